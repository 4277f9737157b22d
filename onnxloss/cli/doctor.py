from typer import Exit

from onnxloss.cli import flags, terminal


def command(json: flags.Json = False) -> None:
    """Show versions and providers, and how to fix any problem with them. Exits with 1 if there is one.

    Example: onnxloss doctor
    """
    from onnxloss.jobs.doctor import diagnose

    found = diagnose()
    if json:
        terminal.print_json(vars(found))
    else:
        table = [*found.versions.items(), ("", ""), *found.features.items()]
        table += [("Providers", ", ".join(found.providers) or "none"), ("Cache", found.cache)]
        terminal.print_table(table)
        print()
        for problem in found.problems:
            print(f"Problem: {problem}")
        if not found.problems:
            print("No problems found.")
    raise Exit(1 if found.problems else 0)
