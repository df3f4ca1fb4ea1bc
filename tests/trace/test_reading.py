import json
import re
import shutil

import pytest

from evtrain import veto
from evtrain.trace import files, reader, schema, show
from tests.helpers import ROOT
from tests.trace.helpers import VERSION_1, cli, traced

pytestmark = pytest.mark.cpu

HEADER = {
    "format": files.FORMAT,
    "version": files.VERSION,
    "rank": 0,
    "ranks": 1,
    "began": 0,
    "device": "cpu",
    "watch": False,
    "steps": [0, None],
    "packs": [],
}
SITES = [
    {"site": 0, "kind": "stage", "name": "fetch"},
    {"site": 1, "kind": "default", "name": "read", "point": "fetch", "location": "a.py:1"},
    {"site": 2, "kind": "signal", "name": "pre_step"},
    {"site": 3, "kind": "wait", "name": "fit()"},
    {"site": 4, "kind": "default", "name": "differentiate", "point": "backward"},
]


def write(folder, *lines, **header):
    path = folder / f"rank-{header.get('rank', 0)}.jsonl"
    records = [HEADER | header, *SITES, *lines]
    path.write_bytes(
        b"".join(r if isinstance(r, bytes) else json.dumps(r).encode() + b"\n" for r in records)
    )
    return path


def enter(site, ms, step=0):
    return {"in": site, "step": step, "t": ms * 10**6}


def leave(site, ms, **more):
    return {"out": site, "t": ms * 10**6, **more}


def test_the_summary_adds_up_and_sees_through_a_wait_in_the_backward_pass(tmp_path):
    for rank, (fetched, waited) in enumerate([(10, 20), (60, 60)]):
        lines = [enter(0, 0), enter(1, 1), leave(1, fetched), leave(0, fetched)]
        lines += [enter(3, fetched), leave(3, waited), enter(2, waited), leave(2, waited)]
        write(tmp_path, *lines, enter(4, waited + 5), leave(4, 100), rank=rank, ranks=2)
    out = re.sub(" +", " ", cli("summary", tmp_path).out)
    assert "0 100.00 ms 10.0% 10.0% 5.0%\n 1 100.00 ms 60.0% 0.0% 5.0%" in out
    assert "Slowest rank: 1, which works 59.00 ms a step against 9.00 ms" in out
    assert "difference is in read (a.py:1) on fetch" in out
    assert "2 70.00 ms 2.00 ms 35.00 ms 60.00 ms [fetch]" in out


def test_a_version_1_trace_stays_readable(tmp_path):
    summary = re.sub(" +", " ", cli("summary", VERSION_1).out)
    assert "steps 1 to 2, 2 of 2 ranks" in summary
    assert re.search(r"2 1 1 spike \(.*\) on pre_optimizer_step gradient spike", summary)
    tree = [line[12:] for line in cli("show", VERSION_1, "--step", 2, "--rank", 1).out.splitlines()]
    guard = tree.index("  pre_optimizer_step*")
    assert tree[guard + 2].startswith("    veto spike (")
    assert tree[guard + 3] == "      veto: gradient spike"
    assert "only rank 1: [step] > pre_optimizer_step* > spike" in cli("diff", VERSION_1).out
    assert cli("export", VERSION_1, tmp_path / "out.json").status == 0


def test_a_version_1_trace_has_the_step_numbers_of_a_new_one(tmp_path):
    def steps(trace):
        names = ("on_fit_start", "fetch", "fit()", "forward", "on_skip", "post_step", "on_fit_end")
        return [
            (s.name, s.step) for s in trace.spans() if s.name in names and s.site.kind != "guards"
        ]

    old = steps(reader.open_run(VERSION_1)[0])
    assert [step for name, step in old if name == "fit()"] == [1, 2]
    new = traced(None, veto("pre_optimizer_step", once=2)(lambda event: True), steps=2)
    assert [each for each in old if each[0] != "fit()"] == steps(new)
    hang = {"step": 4, "t": 0, "seconds": 1, "stack": []}
    for path, step in {"[step] > [forward]": 5, "post_step > log": 5, "[evaluation]": 4}.items():
        out = cli("summary", write(tmp_path, {"hang": path, **hang}, version=1)).out
        assert f"at step {step}, in {path}" in out


def test_a_file_cut_off_anywhere_is_readable(tmp_path):
    path = write(tmp_path, enter(0, 0), enter(1, 1), {"veto": "é", "step": 0}, leave(1, 2))
    whole = path.read_bytes()
    for length in range(whole.index(b"\n"), len(whole)):
        path.write_bytes(whole[:length])
        (trace,) = reader.open_run(path)
        assert len(list(trace.walk())) == whole[: length + 1].count(b"\n") - 1


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"in":0,"st\n', "it is not JSON"),
        (b'{"veto":"\xff","step":0}\n', "it is not JSON"),
        (b"[" * 10**5 + b"\n", "it is not JSON"),
        (b" " * 2**21, "it is longer than 1 MiB"),
        ([1], "it is not a JSON object"),
        ({"up": 1}, "it is no known kind of record"),
        ({"in": 0, "t": 10**7}, 'it lacks "step"'),
        ({"in": 0, "step": "0", "t": 10**7}, "its \"step\" cannot be '0'"),
        ({"out": 0, "t": 10**400}, 'its "t" cannot be 1000'),
        ({"metrics": {"loss": "low"}, "step": 0, "t": 0}, 'its "metrics" cannot be'),
        (enter(9, 9), "site 9 has not been described"),
        (SITES[0], "it describes site 0 a second time"),
        (leave(1, 9), "it ends read, which is not the innermost open span"),
        (leave(0, 1), "its time is earlier"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_bad_line_is_named_by_file_and_line(tmp_path, line, fault):
    path = write(tmp_path, enter(0, 5), line, leave(0, 20))
    out = tmp_path / "out.json"
    commands = [["summary"], ["show", "--step", 0], ["diff", path], ["export", out]]
    for name, *options in commands:
        status, _, error = cli(name, path, *options)
        assert (status, error.count("\n")) == (2, 1)
        assert f"{path}:8: bad line: {fault}" in error
    assert list(tmp_path.iterdir()) == [path]


def test_lines_that_ctrl_c_kept_from_being_written_are_not_missed(tmp_path):
    stop = {"error": "KeyboardInterrupt"}
    write(tmp_path, enter(0, 0), leave(2, 1, **stop), enter(1, 2), leave(0, 3, **stop))
    out = cli("summary", tmp_path).out
    assert re.search(r"\[fetch\] +KeyboardInterrupt", out)
    assert "ends at" not in out


def test_what_is_no_trace_is_refused(tmp_path):
    assert "does not exist" in cli("summary", tmp_path / "nowhere").err
    assert "holds no trace" in cli("summary", tmp_path).err
    assert (
        "version 3, and this evtrain reads versions up to 2"
        in cli("summary", write(tmp_path, version=3)).err
    )
    assert ':1: bad line: its "rank"' in cli("summary", write(tmp_path, rank="x")).err
    assert ":1: bad line: it is not the UTF-8 header" in cli("summary", __file__).err
    deep = write(tmp_path, *[enter(0, 0)] * (reader.MOST_DEPTH + 1))
    assert "nests spans more than" in cli("summary", deep).err
    shutil.copy(deep, tmp_path / "rank-1.jsonl")
    assert "of the same rank" in cli("summary", tmp_path).err


def test_a_step_or_rank_that_is_not_there_is_answered_with_those_that_are():
    assert "It holds steps 0 to 2." in cli("show", VERSION_1, "--step", 7).err
    assert "Choose from: [0, 1]" in cli("show", VERSION_1, "--step", 0, "--rank", 2).err


def test_endless_reasons_and_spans_give_bounded_output(tmp_path):
    count = show.MOST_LINES + 7
    write(tmp_path, *({"veto": f"norm {number}", "step": 0} for number in range(count)))
    assert f"and {count - 20} more" in cli("summary", tmp_path).out
    assert "and 7 more records" in cli("show", tmp_path, "--step", 0).out


def test_users_text_cannot_drive_the_terminal(tmp_path):
    text = "\x1b[2J[bold]\n\u202e"
    site = {"site": 5, "kind": "veto", "name": text, "point": text, "aside": [text]}
    write(tmp_path, site, enter(5, 0), {"veto": text, "step": 0}, leave(5, 1, error=text))
    for out in (cli("summary", tmp_path).out, cli("show", tmp_path, "--step", 0).out):
        assert r"\x1b[2J[bold]\n\u202e" in out
        assert out.replace("\n", "").isprintable()


def test_the_format_page_lists_every_record_and_field():
    rows = (ROOT / "docs/trace-format.md").read_text().splitlines()
    for kind, fields in schema.RECORDS.items():
        row = next(row for row in rows if row.startswith(f"| `{kind}` |") and row.count("|") == 4)
        assert all(f"`{field.rstrip('?')}`" in row for field in fields), kind
