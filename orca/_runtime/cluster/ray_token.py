"""Manages Ray's authentication token, without which anyone who reaches its ports can run code."""

import contextlib
import functools
import importlib.metadata
import os
import secrets
from pathlib import Path

from orca._runtime.cluster import environment, patches, spark_session
from orca._runtime.log import logger

_OWN = secrets.token_hex(32)


@functools.cache
def version() -> str:
    """Return the version of the installed Ray, without importing it."""
    return importlib.metadata.version("ray")


def exists() -> bool:
    """Whether the installed Ray supports token authentication."""
    return spark_session.release(version()) >= (2, 52)


def turn_on(stack: contextlib.ExitStack) -> dict[str, str]:
    """Give a token to the Ray that this process starts next, and return the variables for it."""
    if not exists():
        logger.warning(
            "Ray %s has no token, so anyone who can reach its ports can run code. Ray 2.52 has "
            'one, and backend="spark" and "local" need no Ray.',
            version(),
        )
        return {}
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _users_token() or _OWN}
    _set(variables, stack)
    return variables


def present(stack: contextlib.ExitStack) -> None:
    """Turn on token authentication for joining a cluster, if the user has set a token."""
    if exists() and {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & set(os.environ):
        _set({"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}, stack)


def _users_token() -> str:
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(named or "~/.ray/auth_token").expanduser()
    if named or file.exists():
        return file.read_text().strip()
    return ""


def _set(variables: dict[str, str], stack: contextlib.ExitStack) -> None:
    stack.callback(patches.reload_ray_token)  # For a Ray that the user starts afterwards.
    stack.enter_context(environment.variables(variables))
    patches.reload_ray_token()
