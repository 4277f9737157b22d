"""Where a server listens, who may call it, and how much it holds."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from onnxloss.errors import OnnxLossError, check_count
from onnxloss.options.group import Flag, Group, at_commas

KEY_VARIABLE = "ONNXLOSS_API_KEY"
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *([KMGT])(?:I?B)?|0+", re.IGNORECASE)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")

_calling = functools.partial(Flag, panel="Who may call")


@dataclass(frozen=True, kw_only=True)
class ServerOptions(Group):
    host: Annotated[str, _calling("The address to listen on. Any but this machine's own needs a key.")] = "127.0.0.1"
    port: Annotated[int, _calling("The port to listen on. 0 takes one that is free.")] = 8000
    api_key: Annotated[
        str | None,
        _calling(
            f"The key that clients must send. Default: {KEY_VARIABLE}, which other users cannot see in ps.", "KEY"
        ),
    ] = dataclasses.field(default=None, repr=False)
    trusted_host: Annotated[
        Sequence[str],
        _calling("Also answer to this host name. Repeat it for several.", "NAME", typed=list[str], parse=at_commas),
    ] = ()
    trusted_origin: Annotated[
        Sequence[str],
        _calling(
            "Let web pages from this origin call, such as http://localhost:5173. Repeat it for several.",
            "ORIGIN",
            typed=list[str],
            parse=at_commas,
        ),
    ] = ()
    name: Annotated[str | None, Flag("What clients call the model. Default: MODEL, as it is typed here.")] = None
    cache_size: Annotated[
        str | None,
        Flag(
            "Memory for the prefixes that were seen before, such as 500MB or 4GB; 0 for none. Default: twice the "
            "model's weights, from 256MB to 4GB.",
            "SIZE",
        ),
    ] = None
    max_length: Annotated[
        int | None, Flag("The most tokens to read at once. Default: the model's context length, up to 32,768.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("--max-length", self.max_length, least=2)
        if not 0 <= self.port < 2**16:
            raise OnnxLossError(f"--port must be from 0 to 65535, and not {self.port}.")
        if self.cache_size is not None and not _SIZE.fullmatch(self.cache_size):
            raise OnnxLossError(f"--cache-size takes a size such as 500MB or 4GB, or 0, and not {self.cache_size!r}.")
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise OnnxLossError(
                    f"--trusted-origin takes one site, such as https://example.org, and not {origin!r}."
                )
        for name in self.trusted_host:
            if not re.fullmatch(r"[\w.-]+", name):
                raise OnnxLossError(f"--trusted-host takes one name with no port, such as example.org, not {name!r}.")

    @property
    def origins(self) -> list[str]:
        """As browsers write them."""
        return [origin.lower().removesuffix("/") for origin in self.trusted_origin]

    @property
    def cache_bytes(self) -> int | None:
        size = _SIZE.fullmatch(self.cache_size or "")
        if size is None:
            return None
        return int(float(size[1]) * 1024 ** "_KMGT".index(size[2].upper())) if size[1] else 0
