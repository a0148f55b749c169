"""The console that logs and progress bars share, so that neither writes over the other."""

from rich.console import Console

console = Console(stderr=True, highlight=False, soft_wrap=True)
