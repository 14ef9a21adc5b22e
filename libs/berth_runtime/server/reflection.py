"""The descriptors that server reflection answers from."""

from typing import Any

from google.protobuf import descriptor_pool


class ReflectionPool:
    """Protobuf's own pool, but it also finds a call by name, which `grpcurl describe SERVICE.CALL` asks for."""

    def __init__(self) -> None:
        self._pool: Any = descriptor_pool.Default()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        try:
            return self._pool.FindFileContainingSymbol(symbol)
        except KeyError:
            return self._pool.FindMethodByName(symbol).containing_service.file
