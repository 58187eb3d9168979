# For checking the package's source. The build writes the full stubs from the compiled module.
from typing import Any

def __getattr__(name: str) -> Any: ...
