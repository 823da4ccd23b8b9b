"""A server that kills its own workers first has them hand over."""

from launching import Launched, script

SERVER = """
import multiprocessing
import otel_opscope as opscope
from otel_opscope.runtime.process import process

def work(name, line):
    while True:
        opscope.step("decode", model=name).record(0.01, output_tokens=line.recv())
        line.send("done")

def ask(name, tokens):
    lines[name].send(tokens)
    lines[name].recv()

lines, workers = {}, {}
for name in ("killed", "spared"):
    lines[name], theirs = multiprocessing.Pipe()
    workers[name] = multiprocessing.get_context("fork").Process(target=work, args=(name, theirs))
    workers[name].start()
    ask(name, 3)
process.place.call_in([workers["killed"].pid])
workers["killed"].kill()
ask("spared", 4)
workers["spared"].terminate()
"""


def test_those_named_lose_nothing_and_the_others_go_on(tmp_path):
    with Launched(tmp_path, script(tmp_path, SERVER)) as program:
        assert program.wait() == 0
        profile = program.saved
    assert {row.model: row.output_tokens for row in profile.steps} == {"killed": 3, "spared": 7}
    assert profile.dropped == ()
