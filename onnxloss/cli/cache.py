from typing import Annotated, Literal

from typer import Argument

from onnxloss.cli import flags, terminal


def command(
    action: Annotated[Literal["list", "clear"], Argument(help="Show the cached models, or remove them all.")] = "list",
    json: flags.Json = False,
) -> None:
    """List or clear the cache, which holds the models that other commands had to export first.

    Example: onnxloss cache list
    """
    from onnxloss.store import cache

    sizes = {str(folder): cache.size_in_bytes(folder) for folder in cache.exports()}
    if action == "clear":
        cache.clear()
    if json:
        entries = [{"folder": folder, "bytes": size} for folder, size in sizes.items()]
        terminal.print_json({"root": str(cache.root()), "entries": entries, "cleared": action == "clear"})
        return
    if action == "list":
        terminal.print_table([(f"{size / 1e6:,.0f} MB", folder) for folder, size in sizes.items()])
    summary = f"{len(sizes)} model(s), {sum(sizes.values()) / 1e6:,.0f} MB, in {cache.root()}"
    print(f"Removed {summary}" if action == "clear" else summary)
