"""Make Small-ImageNet's table of WordNet ids.

    python scripts/make_imagenet_ids.py [--wordnet DIR] [--imagenet-1k FILE]

It needs WordNet 3.0 (Princeton University), such as Debian's wordnet-base.
"""

import argparse
import json
import re
from pathlib import Path

TABLE = Path(__file__).parents[1] / "lightning_glorot/datamodules/files/imagenet_ids.json"

# The paper gives the names; the ids are our reading of them.
ROOTS = {
    "reptiles": "n01661091",
    "vehicles": "n04524313",
    "birds": "n01503061",
    "mammals": "n01861778",
    "fish": "n02512053",
    "furniture": "n03405725",
    "instruments": "n03800933",
    "tools": "n04451818",
    "flowers": "n11669921",
    "fruits": "n13134947",
}


def hyponyms(wordnet: Path) -> dict[str, list[str]]:
    """The children of each noun. In data.noun, "~ offset n" points to one."""
    lines = (wordnet / "data.noun").read_text(encoding="latin-1").splitlines()
    return {
        f"n{line[:8]}": [f"n{i}" for i in re.findall(r" ~ (\d{8}) n ", line.partition("|")[0])]
        for line in lines
        if line[:8].isdigit()
    }


def subtree(root: str, children: dict[str, list[str]]) -> set[str]:
    return {root}.union(*(subtree(child, children) for child in children[root]))


def groups(wordnet: Path) -> dict[str, str]:
    """The ids under each root. One that lies under two roots belongs to neither."""
    children = hyponyms(wordnet)
    trees = {name: subtree(root, children) for name, root in ROOTS.items()}
    return {
        name: " ".join(sorted(ids.difference(*(trees[other] for other in trees if other != name))))
        for name, ids in trees.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wordnet", type=Path, default=Path("/usr/share/wordnet"))
    parser.add_argument("--imagenet-1k", type=Path, help="Any text with ImageNet-1k's 1,000 ids.")
    parser.add_argument("--out", type=Path, default=TABLE)
    args = parser.parse_args()
    if args.imagenet_1k:
        in_1k = " ".join(sorted(set(re.findall(r"n\d{8}", args.imagenet_1k.read_text()))))
    else:
        in_1k = json.loads(TABLE.read_text())["imagenet_1k"]
    credit = "WordNet 3.0, Copyright 2006 by Princeton University; ImageNet, Deng et al. (2009)"
    table = {"credit": credit, "groups": groups(args.wordnet), "imagenet_1k": in_1k}
    args.out.write_text(json.dumps(table, indent=1) + "\n")


if __name__ == "__main__":
    main()
