"""Split and concat: `jobs` turns pieces into arrays, `cpu` and `kernel` run them, and a `lane` orders them."""
