"""Resolves the relative paths of shell commands, within one command and across a session's commands."""

import posixpath

UNKNOWN_DIRECTORY = "?"  # the working directory after a `cd` whose destination is not reported


def is_relative_path(target: str) -> bool:
    """Return whether `target` depends on the working directory. A URI, an ARN or a variable does not."""
    return bool(target) and target[0] not in "/~$?…" and ":" not in target


def resolve_path(directory: str, target: str) -> str:
    """Return `target` as seen from `directory`. An empty `directory` is the initial working directory."""
    if not directory or not is_relative_path(target):
        return target
    path = posixpath.join(directory, target)
    root, separator, remainder = path.partition("/")
    if root and not is_relative_path(root):  # `..` cannot cancel a variable or an unknown directory
        return root + separator + posixpath.normpath(remainder)
    return posixpath.normpath(path)
