"""Keeps an OpenAI-style server busy, and prints the sums of its answers' `usage` as JSON.

python examples/load_generator.py --url http://127.0.0.1:8000 --concurrency 4 --seconds 60
"""

import argparse
import http.client
import itertools
import json
import sys
import threading
import time
import urllib.request
from collections import Counter

TOPICS = ("tides", "how a cache works", "the history of salt", "why bread rises", "rooflines")
TIMEOUT_SECONDS = 600


def body_for(number, route, model, max_tokens):
    """The same for each number, so that two runs can be compared. Every other one streams."""
    text = f"Explain {TOPICS[number % len(TOPICS)]}." + " Be clear." * (number % 7)
    if route == "embeddings":
        return {"model": model, "input": [text, *TOPICS[: number % 3]]}
    body = {"model": model, "max_tokens": max_tokens, "temperature": 0}
    if number % 2:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if route == "completions":
        return {**body, "prompt": text}
    return {**body, "messages": [{"role": "user", "content": text}]}


def ask(url, route, body, headers=None):
    """The answer's JSON objects: one, or each event of a stream."""
    request = urllib.request.Request(
        f"{url.rstrip('/')}/v1/{route}",
        json.dumps(body).encode(),
        {"Content-Type": "application/json", **(headers or {})},
    )
    with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response:
        if not body.get("stream"):
            return [json.load(response)]
        events = (line[5:].strip() for line in response if line.startswith(b"data:"))
        return [json.loads(event) for event in events if event != b"[DONE]"]


def usage_of(answer):
    if failed := [part["error"] for part in answer if part.get("error")]:
        raise ValueError(failed[0])
    usage = next((part["usage"] for part in reversed(answer) if part.get("usage")), {})
    return {name: usage[name] for name in ("prompt_tokens", "completion_tokens") if name in usage}


def keep_asking(options, numbers, stop, totals):
    while not stop.is_set() and (
        (number := next(numbers)) < options.requests or not options.requests
    ):
        body = body_for(number, options.route, options.model, options.max_tokens)
        try:
            totals.update(usage_of(ask(options.url, options.route, body)), requests=1)
        except (OSError, ValueError, http.client.HTTPException) as error:
            totals.update(failures=1)
            print(f"request {number} failed: {error}", file=sys.stderr)
            stop.wait(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add(
        "--route",
        default="chat/completions",
        choices=("chat/completions", "completions", "embeddings"),
    )
    add("--concurrency", type=int, default=4)
    add("--seconds", type=float, default=60, help="0: until it is stopped")
    add("--requests", type=int, default=0, help="stop after this many")
    add("--max-tokens", type=int, default=48)
    options = parser.parse_args()

    numbers, stop, start = itertools.count(), threading.Event(), time.monotonic()
    parts = [Counter() for _ in range(options.concurrency)]
    clients = [
        threading.Thread(target=keep_asking, args=(options, numbers, stop, part), daemon=True)
        for part in parts
    ]
    for client in clients:
        client.start()
    try:
        while any(client.is_alive() for client in clients):
            time.sleep(0.1)
            if options.seconds and time.monotonic() - start > options.seconds:
                stop.set()
    except KeyboardInterrupt:
        stop.set()
    totals = {"requests": 0, "failures": 0, **sum(parts, Counter())}
    print(json.dumps({**totals, "seconds": round(time.monotonic() - start, 1)}))
    return int(totals["failures"] > 0)


if __name__ == "__main__":
    sys.exit(main())
