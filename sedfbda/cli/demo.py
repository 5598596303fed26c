"""`sedfbda demo`."""

from pathlib import Path

from sedfbda.cli.main import command_parser
from sedfbda.memory import keep_freed_memory


def run(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument("--output", type=Path, default="runs/demo", help="the run; its corpus goes into corpus/ there")
    options, settings = parser.parse_known_args(arguments)

    from sedfbda.cli.fit import print_summary
    from sedfbda.metrics.comparison import compare
    from sedfbda.reports.text import comparison_cells
    from sedfbda.runs.config import CommandLine
    from sedfbda.runs.demo import demo

    keep_freed_memory(training=True)
    adapted, control = demo(options.output, CommandLine(settings))
    print_summary(adapted)
    systems = compare({"control": [control.path], "transport": [adapted.path]}, "test").systems
    without, _ = comparison_cells(systems["control"], ".3f")
    score, gain = comparison_cells(systems["transport"], ".3f")
    print(f"\nEvent F1 on the made-up test clips: {score} with transport and {without} without. The gain is {gain}.")
