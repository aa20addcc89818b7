"""What pip and uv share: running one of them, and quoting it without the credentials of an index."""

import re
import subprocess
from collections.abc import Callable, Mapping, Sequence

Tell = Callable[[str], None]
_LONGEST_CAUSE = 400


class Failed(Exception):
    """An installer has ended with an error. The argument is all that it said, without credentials."""

    @property
    def cause(self) -> str:
        said = " ".join(str(self).split())
        return re.split("(?i)\\berror: |\N{MULTIPLICATION SIGN} ", said, maxsplit=1)[-1][:_LONGEST_CAUSE].rstrip(".")


def without_credentials(text: str) -> str:
    """The text without the `user:password@` and the query of each URL, either of which may hold a token."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))


def run(command: Sequence[str], variables: Mapping[str, str], tell: Tell = lambda _: None) -> None:
    """Run an installer, and tell each line that it prints. Raises Failed."""
    said = []
    with subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                said.append(without_credentials(line.strip()))
                tell(said[-1])
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise Failed("\n".join(said))
