"""The report that `compare` returns."""

from rich.console import Console, ConsoleOptions, RenderResult

from trt_attn.comparison import table
from trt_attn.comparison.report_data import ReportData


class Report(ReportData):
    """A comparison's results, which rich prints as a table."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return table.render(self, options.max_width)
