"""Split and concat: `jobs` turns pieces into arrays, and a `copier` runs a kernel on them, from `cpu` or `gpu`."""
