"""What every stand-in command does with the arguments that only the stand-in has."""

import os
import sys
import time


def parse(words):
    return dict(word.split("=", 1) for word in words if "=" in word)


def act(options):
    print(options.get("say", "working"), flush=True)
    if "tell" in options:
        print(os.environ.get(options["tell"], "unset"), file=sys.stderr, flush=True)
    if "runtime_map_prior" in options:
        with open(options["runtime_map_prior"]) as prior:
            print("prior:", prior.read())
    deadline = time.monotonic() + 240
    while "gate" in options and not os.path.exists(options["gate"]):
        if time.monotonic() > deadline:
            sys.exit(9)
        time.sleep(0.05)
    return int(options.get("exit", 0))
