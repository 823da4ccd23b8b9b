import gzip
import json
import math
import random
import socket
from html.parser import HTMLParser

import pytest
from commands import SAMPLES, cells, real_file, run

import otel_opscope as opscope
from otel_opscope.testing import FakeClock, capture

MS = 1e-3
USUAL = {"Up": 4 * MS, "Down": 3 * MS, "RmsNorm": 1 * MS, "FusedAttention": 2 * MS}
REST = "(rest of the step)"


def steps(times, count=10, kind="decode", tokens=1, jitter=0, seed=0, costs=None, **shape):
    """Each step is (kind, shape, tokens, bricks). A brick called None is time outside bricks."""
    draw = random.Random(seed)
    return [
        (
            kind,
            {"model": "m", **shape},
            tokens,
            [
                (name, seconds * draw.lognormvariate(0, jitter), (costs or {}).get(name, {}))
                for name, seconds in times.items()
            ],
        )
        for _ in range(count)
    ]


def times(factor, of=USUAL):
    return {name: factor * seconds for name, seconds in of.items()}


@pytest.fixture
def saved(tmp_path):
    """Records steps on a device of 100 GFLOP/s and 10 GB/s."""

    def save(planned, **settings):
        peaks = {"peak_flops_per_second": 1e11, "peak_bytes_per_second": 1e10, **settings}
        with capture(clock=FakeClock(), budget=0, **peaks) as seen:
            for kind, shape, tokens, bricks in planned:
                with opscope.step(kind, **shape) as step:
                    for name, seconds, cost in bricks:
                        if name is None:
                            seen.clock.advance(seconds)
                            continue
                        with opscope.brick(name, **cost):
                            seen.clock.advance(seconds)
                    if tokens:
                        step.add_tokens(**{"input" if kind == "prefill" else "output": tokens})
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        seen.profile.save(path)
        return path

    return save


@pytest.fixture
def diff(saved):
    def compare(before, after, limit=5):
        paths = [saved(each) if isinstance(each, list) else each for each in (before, after)]
        outcome = run("diff", *paths, "--format", "json", "--fail-over", limit)
        assert outcome.status in (0, 1), outcome.err
        assert outcome.err.count("slower") == outcome.status
        found = json.loads(outcome.out)
        for section in found["sections"]:
            changes = [row["change_seconds"] for row in section["bricks"]]
            assert changes == sorted(changes, reverse=True)
            if section["change_seconds"] is not None:
                assert math.fsum(changes) == pytest.approx(section["change_seconds"], abs=1e-14)
        rows = {row["name"]: row for row in found["bricks"]}
        return {**found, "failed": bool(outcome.status), "rows": rows}

    return compare


def slower(found):
    return [row["name"] for row in found["bricks"] if row["verdict"] == "slower"]


@pytest.mark.parametrize("count", [1, 2, 30])
def test_a_deterministic_regression_is_found_however_few_the_steps(diff, count):
    found = diff(steps(USUAL, count), steps({**USUAL, "Down": 4 * MS}, count))
    assert (found["failed"], found["unit"], slower(found)) == (True, "token", ["DownProjection"])
    assert found["bricks"][0]["change_seconds"] == pytest.approx(MS)
    assert (found["before_seconds"], found["after_seconds"]) == pytest.approx((10 * MS, 11 * MS))


@pytest.mark.parametrize(("limit", "fails"), [(0, True), ("9.9%", True), (10, False)])
def test_it_fails_only_above_the_limit(diff, limit, fails):
    assert diff(steps(USUAL), steps(times(1.1)), limit)["failed"] is fails


def test_a_longer_or_faster_run_does_not_fail(diff):
    assert diff(steps(USUAL, 5), steps(USUAL, 50), 0)["verdict"] == "same"
    found = diff(steps(USUAL), steps(times(0.5)), 0)
    assert (found["failed"], found["real_change_percent"]) == (False, -50)


def test_new_and_vanished_bricks_and_time_outside_bricks_are_parts(diff):
    before = {"Up": 4 * MS, "Old": 2 * MS, None: 1 * MS}
    found = diff(steps(before, tokens=2), steps({"Up": 4 * MS, "New": MS, None: 5 * MS}, tokens=2))
    changes = {name: row["change_seconds"] / MS for name, row in found["rows"].items()}
    assert changes == pytest.approx({REST: 2, "New": 0.5, "UpProjection": 0, "Old": -1})


def test_a_change_is_split_into_work_and_efficiency(diff):
    before = steps(USUAL, costs={"Up": {"flops": 10**8, "bytes": 10}})  # a floor of 1 ms
    after = steps({**USUAL, "Up": 9 * MS}, costs={"Up": {"flops": 3 * 10**8, "bytes": 10}})
    rows = diff(before, after)["rows"]
    split = rows["UpProjection"]["work_seconds"], rows["UpProjection"]["efficiency_seconds"]
    assert split == pytest.approx((2 * MS, 3 * MS))
    assert rows["RmsNorm"]["work_seconds"] is rows["RmsNorm"]["efficiency_seconds"] is None


def test_other_peaks_are_named_and_the_same_cost_is_no_more_work(diff, saved):
    planned = steps(USUAL, costs={"Up": {"flops": 10**8, "bytes": 10}})
    found = diff(planned, saved(planned, peak_flops_per_second=5e10))
    assert found["rows"]["UpProjection"]["work_seconds"] == 0
    assert "100 G before, 50.0 G after" in found["differences"][0]


@pytest.mark.parametrize("seed", range(4))
def test_noise_and_drift_pass_while_real_slowdowns_fail(diff, saved, seed):
    def noisy(of):
        return steps(of, 80, jitter=0.1, seed=seed + 100)

    before = saved(steps(USUAL, 80, jitter=0.1, seed=seed))
    # Many times the standard error of a mean, but no more than one step differs from the next.
    drifted = diff(before, noisy(times(1.07)))
    assert (drifted["failed"], drifted["verdict"]) == (False, "noise")
    assert diff(before, noisy(times(1.25)))["failed"]
    one = diff(before, noisy({**USUAL, "RmsNorm": 2 * MS}))
    assert (one["failed"], slower(one)) == (True, ["RmsNorm"])


def test_a_few_uneven_steps_prove_nothing(diff):
    before = steps(USUAL, 1) + steps(times(1.2), 1)
    assert diff(before, steps(times(1.2), 1) + steps(times(1.4), 1))["verdict"] == "noise"


def test_a_brick_that_stalls_now_and_then_is_a_regression(diff):
    after = (steps(USUAL, 9) + steps({**USUAL, "RmsNorm": 21 * MS}, 1)) * 30
    found = diff(steps(USUAL, 300), after)
    assert (found["failed"], slower(found)) == (True, ["RmsNorm"])


def test_a_cold_step_neither_is_a_regression_nor_hides_one(diff):
    cold = steps({**USUAL, "Up": 504 * MS, "RmsNorm": 101 * MS, None: 0}, 1)
    found = diff(steps(USUAL, 20), cold + steps(USUAL, 19), 0)
    assert (found["failed"], found["verdict"], slower(found)) == (False, "same", [])
    assert found["after"]["set_aside_seconds"] == pytest.approx(600 * MS)

    cold = steps({**USUAL, "Up": 504 * MS, "Down": 4 * MS}, 1)
    found = diff(steps(USUAL, 20), cold + steps({**USUAL, "Down": 4 * MS}, 19))
    assert (found["failed"], found["bricks"][0]["name"]) == (True, "DownProjection")


@pytest.mark.parametrize("warm", [0, 2, 9])
def test_a_cold_prefill_is_not_a_regression(diff, warm):
    def planned(cold):
        prefills = steps(times(cold), 1, "prefill", 16) + steps(times(3), warm, "prefill", 16)
        return prefills + steps(USUAL, 60)

    found = diff(planned(20), planned(90))
    assert (found["failed"], found["after"]["step"]) == (False, "decode")


def test_a_different_mix_of_prefill_and_decode_is_no_change(diff):
    def planned(prefills):
        return steps(times(9), prefills, "prefill", 64) + steps(USUAL, 20)

    assert [x["verdict"] for x in diff(planned(2), planned(40), 0)["sections"]] == ["same"] * 2
    assert "only after, so not compared: m prefill" in diff(planned(0), planned(3))["differences"]


def test_a_regression_in_the_lesser_kind_of_step_comes_first(diff):
    def planned(up):
        return steps({**USUAL, "Up": up}, 3, "prefill", 8) + steps(USUAL, 50)

    found = diff(planned(4 * MS), planned(8 * MS))
    assert (found["failed"], found["after"]["step"]) == (True, "prefill")
    assert found["bricks"][0]["change_seconds"] == pytest.approx(4 * MS / 8)


def test_a_smaller_batch_is_load_until_the_step_itself_is_slower(diff):
    before = steps(times(2), tokens=8, sequences=8)
    found = diff(before, steps(USUAL, sequences=1))
    assert (found["failed"], found["verdict"], slower(found)) == (False, "load", [])
    assert "load, in sequences a step: 8.00 before, 1.00 after" in found["differences"]
    assert diff(before, steps(times(3), sequences=1))["failed"]


def test_a_longer_context_excuses_attention_and_nothing_else(diff):
    before, longer = steps(USUAL, context_tokens=100), {**USUAL, "FusedAttention": 6 * MS}
    found = diff(before, steps(longer, context_tokens=400))
    assert (found["failed"], found["rows"]["FusedAttention"]["verdict"]) == (False, "load")
    found = diff(before, steps({**longer, "Up": 5 * MS}, context_tokens=400))
    assert (found["real_change_percent"], slower(found)) == (10, ["UpProjection"])


def test_a_model_is_compared_with_its_fine_tune(diff):
    found = diff(steps(USUAL), steps({**USUAL, "Adapter": 2 * MS}, model="tuned"))
    assert (slower(found), found["differences"]) == (["Adapter"], ["model: m before, tuned after"])


def test_without_tokens_on_both_sides_times_are_for_a_step(diff):
    found = diff(steps(USUAL, tokens=4), steps(times(2), tokens=0))
    assert (found["unit"], found["change_seconds"]) == ("step", pytest.approx(10 * MS))


def test_bricks_that_one_run_never_timed_are_not_new(diff):
    found = diff(steps({None: 10 * MS}), steps(USUAL))
    assert (list(found["rows"]), found["verdict"]) == ([REST], "same")
    assert "Only whole steps are compared" in found["notes"][0]


def test_bricks_are_not_blamed_from_the_first_step_alone(diff, tmp_path):
    def log(name, up):
        first = {"bricks": [{"name": "Up", "seconds": up}, {"name": "Down", "seconds": MS}]}
        step = {"opscope": 1, "kind": "decode", "wall_seconds": 10 * MS}
        lines = [{**step, **first}, step, step, step]
        (tmp_path / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
        return tmp_path / name

    found = diff(log("a", MS), log("b", 8 * MS))
    assert list(found["rows"]) == [REST]
    assert "only one step was detailed" in found["notes"][0]


def test_bricks_timed_elsewhere_are_the_whole(diff, tmp_path):
    def recorded(name, seconds):
        opscope.reset()
        for _ in range(3):
            with opscope.step("decode") as step:
                opscope.brick("Up").record(seconds=seconds)
                step.add_tokens(output=1)
        opscope.snapshot().save(tmp_path / name)
        return tmp_path / name

    found = diff(recorded("a", 100), recorded("b", 120))
    assert (found["real_change_percent"], list(found["rows"])) == (20, ["UpProjection"])


def test_with_no_steps_a_longer_run_is_not_a_slower_one(diff, tmp_path):
    def pmat(name, calls, up_ns):
        each = {"Up": up_ns, "Down": 1000, "RmsNorm": 2000}
        rows = [{"name": k, "count": calls, "total_ns": calls * ns} for k, ns in each.items()]
        (tmp_path / name).write_text(json.dumps({"bricks": rows}))
        return tmp_path / name

    assert not diff(pmat("a", 10, 1000), pmat("b", 70, 1000), 0)["failed"]
    found = diff(pmat("a", 10, 1000), pmat("b", 70, 2000))
    assert (found["unit"], found["real_change_percent"]) == ("run", 25)
    assert found["bricks"][0]["change_seconds"] == pytest.approx(10e-6)
    assert "face value" in found["notes"][0]


def test_inclusive_times_have_no_total(diff, tmp_path):
    document = json.loads((SAMPLES / "pgo.json").read_text())
    most = max(document["functions"].values(), key=lambda each: each["total_cycles"])
    most["total_cycles"] *= 2
    (tmp_path / "slow.json").write_text(json.dumps(document))
    found = diff(SAMPLES / "pgo.json", tmp_path / "slow.json")
    assert (found["change_seconds"], found["real_change_percent"]) == (None, 100)
    assert slower(found) == [most["name"]]
    told = run("diff", SAMPLES / "pgo.json", tmp_path / "slow.json", "--fail-over", "5").err
    assert f": {most['name']} is slower by 100.0% of the largest time; the limit is 5%" in told


def test_detailed_steps_that_stand_for_none_are_not_divided_by(saved):
    path = saved(steps(USUAL))
    document = json.loads(path.read_text())
    document["steps"][0]["represented"] = 0
    for brick in document["bricks"]:
        brick["sampled"] = True
    path.write_text(json.dumps(document))
    assert "100 tok/s" in run("report", path).out
    assert "100 tok/s" in run("report", path, "--format", "html").out
    assert "10.0 ms to 10.0 ms a token" in run("diff", path, path).out


@pytest.mark.parametrize("name", sorted(path.name for path in SAMPLES.iterdir()))
def test_every_format_is_the_same_as_itself(diff, name):
    found = diff(SAMPLES / name, SAMPLES / name, 0)
    assert (found["failed"], {row["verdict"] for row in found["bricks"]}) == (False, {"same"})


def test_a_real_trace_with_slower_attention_kernels(diff, tmp_path):
    path, added_us = real_file("torch-traces/vllm-decode-full.json.gz"), 0
    trace = json.loads(gzip.decompress(path.read_bytes()))
    for event in trace["traceEvents"]:
        if event.get("cat") == "kernel" and "unified_attention_3d" in event["name"]:
            added_us += event["dur"]
            event["dur"] *= 2
    (tmp_path / "slow.json").write_text(json.dumps(trace))
    found = diff(path, tmp_path / "slow.json")
    assert slower(found) == ["kernel_unified_attention_3d"]
    change_us = found["bricks"][0]["change_seconds"] * found["after"]["tokens"] * 1e6
    assert change_us == pytest.approx(added_us, rel=1e-3)


def test_a_running_process_and_standard_input_are_sources(saved):
    before = saved(steps(USUAL, 2))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opscope.start(port=port)
    for _ in range(2):
        opscope.step("decode", model="m").record(20 * MS, output_tokens=1)
    outcome = run("diff", "-", f"localhost:{port}", stdin=before.read_bytes())
    assert "\nm decode: 10.0 ms to 20.0 ms a token (+100.0%); slower\n" in outcome.out
    assert outcome.status == 0


def test_the_text_leads_with_the_answer(saved):
    text = run("diff", saved(steps(USUAL)), saved(steps({**USUAL, "Down": 4 * MS}))).out
    assert text.startswith("Cause (none): m is 10% slower (10.0 ms to 11.0 ms a token), and only")
    assert text.splitlines()[2] == (
        "m decode: 10.0 ms to 11.0 ms a token (+10.0%); slower; "
        "biggest rise: DownProjection, +1.00 ms a token"
    )
    assert ["total", "10.0", "ms", "11.0", "ms", "+1.00", "ms"] in [x[:7] for x in cells(text)]


def test_names_stay_text(saved, tmp_path):
    name = '</td><script src="x">\x1b[2J\n'
    paths = [saved(steps({name: ms * MS, "Up": MS}, model=name)) for ms in (1, 2)]
    assert "\x1b" not in run("diff", *paths).out
    assert run("diff", *paths, "--format", "HTML", "-o", tmp_path / "new/diff.html").out == ""
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "new/diff.html").read_text())
    assert "script" not in tags
    assert texts[texts.index('</td><script src="x">\\x1b[2J\\n') + 3] == "+1.00 ms"


def test_bad_input_gets_one_line(saved):
    decode, prefill, empty = saved(steps(USUAL)), saved(steps(USUAL, kind="prefill")), saved([])
    for arguments, cause in [
        ((decode, "missing.json"), "missing.json: No such file"),
        ((decode, empty), f"{empty}: it has no steps or bricks"),
        ((decode, prefill), "nothing can be compared"),
        (("-", "-"), "only one"),
        *(((decode, decode, f"--fail-over={bad}"), "from 0") for bad in ("nan", "-1", "x", "inf")),
    ]:
        outcome = run("diff", *arguments)
        assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
        assert cause in outcome.err


def test_sampling_that_only_one_run_timed_has_not_become_free(diff):
    timed, untimed = ({**USUAL, name: 2 * MS} for name in ("Sampling", None))
    for pair, when in (((timed, untimed), "before"), ((untimed, timed), "after")):
        found = diff(*map(steps, pair))
        assert {row["verdict"] for row in found["bricks"]} == {"same"}
        assert found["rows"][REST]["after_seconds"] == pytest.approx(2 * MS)
        assert any(f"Sampling was timed only {when}" in note for note in found["notes"])
