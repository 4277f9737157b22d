"""Take flags as lm-eval's users type them."""

import re

_TRUTH_VALUES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_MULTITURN = re.compile(r"--fewshot[-_]as[-_]multiturn(?:=(.*))?")


def with_hyphens(flag: str) -> str:
    """--include_path is --include-path."""
    return flag.replace("_", "-")


def one_setting_for_each_flag(arguments: list[str]) -> list[str]:
    """lm-eval's --gen_kwargs may have several KEY=VALUE after it."""
    rewritten: list[str] = []
    for argument in arguments:
        if with_hyphens("".join(rewritten[-2:-1])) == "--gen-kwargs" and re.match(r"\w+=", argument):
            rewritten.append("--gen-kwargs")
        rewritten.append(argument)
    return rewritten


def without_truth_values(arguments: list[str]) -> list[str]:
    """lm-eval's --fewshot_as_multiturn may have true or false after it. Ours is a pair of switches."""
    rewritten, waiting = [], list(arguments)
    while waiting:
        argument = waiting.pop(0)
        if flag := _MULTITURN.fullmatch(argument):
            has_value_apart = flag[1] is None and bool(waiting) and waiting[0].lower() in _TRUTH_VALUES
            value = waiting.pop(0) if has_value_apart else flag[1] or "true"
            if value.lower() in _TRUTH_VALUES:
                argument = "--fewshot-as-multiturn" if _TRUTH_VALUES[value.lower()] else "--no-fewshot-as-multiturn"
        rewritten.append(argument)
    return rewritten
