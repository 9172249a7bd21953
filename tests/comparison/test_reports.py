import io
import json
import math
import re
from html.parser import HTMLParser

import numpy as np
import onnx_ir as ir
import pytest
from rich.console import Console

from tests.comparison import faults
from tests.comparison.faults import ATTN, BLOCK, compare
from trt_attn.comparison import page
from trt_attn.comparison.report import Report
from trt_attn.comparison.report_data import Layer


class Elements(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.found, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def of_class(self, name):
        return [attributes for _, attributes in self.found if attributes.get("class") == name]


def printed(report, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(report)
    return console.file.getvalue()


def spoil_token_9_of_head_1(factor):
    def change(make, value):
        factors = [[[factor if (token, head) == (9, 1) else 1.0] for head in range(2)] for token in range(101)]
        table = make("Constant", value=ir.tensor(np.float32(factors)), dtype=ir.DataType.FLOAT)
        return make("Mul", value, make("Cast", table, to=value.dtype))

    return faults.rewrite(f"{ATTN}/FlashAttention", change)


@pytest.mark.parametrize("factor", [-1.0, math.nan])
def test_each_report_locates_a_fault(bundle, tmp_path, factor):
    spoil_token_9_of_head_1(factor)(bundle)
    folder = bundle.rename(bundle.with_name("<img src=x> & é"))
    report = compare(folder, json=tmp_path / "report.json", html=tmp_path / "report.html")

    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["passed"], saved["first_failure"], saved["remedy"]) == (False, ATTN, report.remedy)
    assert [layer["passed"] for layer in saved["layers"]] == [layer.passed for layer in report.layers]
    for name, index in (("by_token", 9), ("by_head", 1)):
        assert [at for at, error in enumerate(saved["breakdown"][name]) if error is None or error > 0.03] == [index]

    html = Elements(tmp_path / "report.html")
    for words in (folder.name, report.summary(), report.remedy, "The worst is token 9,", "The worst is head 1,"):
        assert words in html.text
    assert not {"script", "img", "iframe"} & {tag for tag, _ in html.found}
    assert [each["href"] for _, each in html.found if {"href", "src"} & each.keys()] == ["data:,"]
    assert len(html.of_class("failed")) == sum(not layer.passed for layer in report.layers)
    assert not re.search(r"\b(nan|inf|None)\b", str([each for tag, each in html.found if tag != "meta"]))

    for width in (80, 120):
        lines = printed(report, width).splitlines()
        assert [line.split()[0] for line in lines[:10] if line.rstrip().endswith("FAIL")] == [BLOCK]
        assert sum(line.startswith(("transformer_blocks", "single_transformer_blocks")) for line in lines[:11]) == 4


def test_a_point_lies_above_its_limit_only_if_it_fails(tmp_path):
    values = [0, 1e-30, 3e-3, 9e-3, 1.2e-2, 4e5, math.inf, math.nan]
    layers = [
        Layer(f"b.{i}", "block", "isolated", f"b.{i}", "x", "error", x, 1e-2, x <= 1e-2) for i, x in enumerate(values)
    ]
    page.write(Report("ort-cpu", "bf16", "64x64", layers), "name", tmp_path / "page.html")
    html = Elements(tmp_path / "page.html")
    (limit,) = {float(re.match(r"M\S+ ([\d.]+)h", each["d"])[1]) for each in html.of_class("limit")}
    passing = [float(each["cy"]) for tag, each in html.found if tag == "circle"]
    failing = [float(re.match(r"M\S+ (\S+?)l", each["d"])[1]) + 5 for each in html.of_class("failed")]
    assert (len(passing), len(failing)) == (4, 4)
    assert 0 <= min(failing) <= max(failing) < limit < min(passing) <= max(passing) <= 170
