"""`graphconv conv ...`: one driver line."""

import json
import shlex
from collections.abc import Sequence

from graphconv.cli.driver import Line, open_driver
from graphconv.cli.status import Status
from graphconv.cli.terminal import notice
from graphconv.problem.arguments import parse_words


async def run_conv(words: Sequence[str]) -> Status:
    settings = parse_words(words, notice)
    line = Line(settings, notice)
    if line.skip_message:
        notice(line.skip_message)

    def say(text: str) -> None:
        if not settings.json:
            print(text, flush=True)

    say(f"MIOpenDriver {' '.join(words)}")
    async with open_driver(settings, say) as driver:
        outcome = await driver.run(line)
    if settings.json:
        print(json.dumps(outcome.as_json(shlex.join(["graphconv", *words]), 1), indent=1))
    return outcome.status
