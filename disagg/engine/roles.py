from typing import Literal

Role = Literal["context", "generation"]
ROLES: tuple[Role, Role] = ("context", "generation")
