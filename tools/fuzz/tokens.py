"""Mutations of text by whole tokens and lines, which get further into a parser than bytes do."""

import random
import re
from collections import defaultdict

import atheris

TOKEN = re.compile(rb'\s+|"[^"\n]*"|\d+|[a-z]\w*\.[\w.]+|[%@#^!.$]?[A-Za-wyz_][A-Za-z_]*|.', re.S)
NUMBERS = [0, 1, 2, 3, -1, 7, 64, 65, 2**20, 2**31, 2**32, 2**48, 2**63 - 1, -(2**63), 2**64]


def kind_of(token):
    if token[:1].isdigit():
        return b"0"
    return (b"op" if b"." in token else b"word") if token[:1].isalpha() else token[:1]


class Mutator:
    """It draws new tokens, phrases and lines from the text itself, or from the seeds."""

    def __init__(self, phrases):
        self.phrases = [re.compile(pattern) for pattern in phrases]
        self.known = defaultdict(list)

    def learn(self, seeds):
        for seed in seeds:
            for token in dict.fromkeys(TOKEN.findall(seed)):
                self.known[kind_of(token)].append(token)
            for phrase in self.phrases:
                self.known[phrase] += dict.fromkeys(phrase.findall(seed))
            self.known["lines"] += seed.splitlines(keepends=True)
        return seeds

    def __call__(self, data, longest, seed):
        rng = random.Random(seed)
        if not data or rng.random() < 0.15:
            return atheris.Mutate(data, longest)
        return rng.choice([self.token, self.token, self.phrase, self.line])(data, rng)[:longest]

    def token(self, data, rng):
        tokens = TOKEN.findall(data)
        at = rng.choice([i for i, token in enumerate(tokens) if not token.isspace()] or [0])
        kind, end = kind_of(tokens[at]), at + rng.randint(1, 6)
        match rng.randrange(8):
            case 0:
                del tokens[at:end]
            case 1:
                tokens[at:end] *= rng.choice([2, 2, 3, 70, 500])
            case 2:
                tokens[at] = rng.choice(tokens)
            case 3 | 4:
                tokens[at] = rng.choice([each for each in tokens if kind_of(each) == kind])
            case _ if kind == b"0":
                tokens[at] = rng.choice([b"?", *(b"%d" % number for number in NUMBERS)])
            case _:
                tokens[at] = rng.choice(self.known[kind] or tokens)
        return b"".join(tokens)

    def phrase(self, data, rng):
        """Changing every copy of a type keeps a program's uses and definitions in agreement."""
        phrase = rng.choice(self.phrases)
        if not (found := phrase.findall(data)):
            return self.token(data, rng)
        old = rng.choice(found)
        new = rng.choice(self.known[phrase] or found)
        new = self.token(old, rng) if rng.random() < 0.5 else new
        return data.replace(old, new, rng.choice([-1, -1, -1, 1]))

    def line(self, data, rng):
        lines = data.splitlines(keepends=True)
        at = rng.randrange(len(lines))
        source = rng.choice([lines, self.known["lines"] or lines])
        lines[at : at + rng.randrange(2)] = rng.choices(source, k=rng.randrange(2))
        return b"".join(lines)
