from typer import Exit

from onnxloss.cli import options, terminal


def command(json: options.Json = False, verbose: options.Verbose = False) -> None:
    """Versions, providers and wheel conflicts, with the fix for each. Exits 1 if something is broken."""
    from onnxloss.runtime.doctor import diagnose

    found = diagnose()
    if json:
        terminal.print_json(vars(found))
    else:
        rest = [("Providers", ", ".join(found.providers) or "none"), ("Cache", found.cache)]
        terminal.print_table([*found.versions.items(), ("", ""), *found.features.items(), *rest])
        print("".join(f"\nProblem: {problem}" for problem in found.problems) or "\nNo problems found.")
    raise Exit(1 if found.problems else 0)
