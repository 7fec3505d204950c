"""A report, its table and its files."""

import collections
import json
import pickle

import jsonschema
import pytest
from support import PRODUCT, ROOT, TRAINED, WIDTH, Block, counted, square, times, trained
from torch import nn

import tch_flops
from tch_flops import Report

FIXTURES = ROOT / "crates/report/tests/fixtures"


@pytest.fixture
def report():
    return trained(nn.Sequential(Block(), square()))


def test_it_prints_as_a_table(report):
    assert report.table(style="ascii", width=100) == TABLE.strip()
    assert str(report) == repr(report) == report.table()


TABLE = """
module      params  calls  forward  backward  recompute  total   share
------------------------------------------------------------------------------
(total)        280           2,048     4,096          -  6,144  100.0% #######
|- 0           208      1    1,536     3,072          -  4,608   75.0% #####
|  |- up        72      1      512     1,024          -  1,536   25.0% ##
|  |- mm                1      512     1,024          -  1,536   25.0% ##
|  `- down      72      1      512     1,024          -  1,536   25.0% ##
`- 1            72      1      512     1,024          -  1,536   25.0% ##
------------------------------------------------------------------------------
FLOP; 1 multiply-add = 2 FLOPs. Matmul, convolution, attention and RNN work only.
"""


def test_figures_are_python_ints(report):
    assert [type(figure) for figure in (report.total.forward, report["0.up"].flops.recompute)] == [int, int]
    assert (report.total.model, report.total.executed) == (12 * PRODUCT, 12 * PRODUCT)


def test_it_follows_the_schema_and_opens_whole(report):
    jsonschema.validate(json.loads(report.to_json()), json.loads((ROOT / "docs/report.schema.json").read_text()))
    assert Report.from_json(report.to_json()) == pickle.loads(pickle.dumps(report)) == report


def test_a_report_and_a_log_from_rust_open():
    text = (FIXTURES / "report-v1.json").read_text()
    assert json.loads(Report.from_json(text).to_json()) == json.loads(text)
    steps = [json.loads(line) for line in (FIXTURES / "log-v1.jsonl").read_text().splitlines()]
    total = tch_flops.Summary(FIXTURES / "log-v1.jsonl").report.total
    assert total.forward == sum(int(step["total"]["forward"]) for step in steps)


def test_reports_merge_and_differ(report):
    twice = Report.merge([report, report])
    assert (twice["1"].flops, twice[""].parameters) == (times(2, TRAINED), report[""].parameters)
    assert report.diff(twice).growth == 1


def test_the_stages_of_a_pipeline_have_their_own_parameters():
    stages = [nn.Sequential(collections.OrderedDict({name: nn.Sequential(square())})) for name in ["first", "second"]]
    assert Report.merge(map(trained, stages))[""].parameters.trainable == 2 * (WIDTH * WIDTH + WIDTH)


def test_a_notebook_shows_a_table_in_which_names_stay_text():
    html = trained(nn.Sequential(collections.OrderedDict({"<script>x</script>|*a*": square()})))._repr_html_()
    assert "<table" in html and "<script>x" not in html
    assert "&lt;script&gt;x&lt;/script&gt;|*a*" in html


def test_a_missing_row_is_a_key_error_that_names_the_nearest(report):
    with pytest.raises(KeyError) as raised:
        report["up"]
    assert str(raised.value).startswith('the report has no row "up"; the nearest are "0.up", ')
    assert report.get("up") is None and "up" not in report


def test_an_empty_count_says_what_to_check():
    assert "run the model inside the `with` block" in counted(lambda: None).problems[0].message
