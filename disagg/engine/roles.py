from typing import Literal

Role = Literal["context", "generation"]
