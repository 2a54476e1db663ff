"""A small evaluation to start from: how well does each sampling method estimate pi?"""

import argparse
import json
import math
import random
from pathlib import Path

SIDE = 200

parser = argparse.ArgumentParser()
parser.add_argument("--method", choices=["random", "stratified"], required=True)
parser.add_argument("--seed", type=int, required=True)
parser.add_argument("--out", type=Path, required=True)
args = parser.parse_args()

draw = random.Random(args.seed).random
if args.method == "random":
    points = [(draw(), draw()) for _ in range(SIDE**2)]
else:
    points = [((x + draw()) / SIDE, (y + draw()) / SIDE) for x in range(SIDE) for y in range(SIDE)]
estimate = 4 * sum(math.hypot(*point) < 1 for point in points) / len(points)
print(f"pi is about {estimate}")
args.out.write_text(json.dumps({"error": abs(estimate - math.pi)}))
