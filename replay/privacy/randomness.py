"""Tells made-up strings from words, names and paths, by which letters stand side by side."""

import re
from functools import lru_cache
from itertools import pairwise

#: For each letter, those that follow it in 97% of the pairs in source code's words.
_FOLLOWERS = """a:bcdfgiklmnprstuvwy b:aeilorsuy c:acehiklortu d:adeilorsu e:acdefgilmnopqrstvwxy
f:aefilortu g:aehilnrsu h:aeiort i:abcdefglmnoprstvxz j:eos k:eis l:adeilostuvy m:abeimopsu
n:acdefgiklnostuvy o:abcdfgiklmnoprstuvw p:aeiloprstuy q:u r:acdefgiklmnorstuvy s:acehiklopstuy
t:acehiloprstuy u:abcdegilmnprst v:aeio w:aehinors x:ceipt y:npst z:e"""
_USUAL = {(ord(rule[0]), ord(after)) for rule in _FOLLOWERS.split() for after in rule[2:]}
#: The words of camelCase and the like, and numbers.
_WORD = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_RUN = re.compile(rb"[A-Za-z0-9]+")
_HEX = re.compile(rb"[0-9a-f]+|[0-9A-F]+")


def is_hex(token: bytes) -> bool:
    return bool(_HEX.fullmatch(token)) and not token.isdigit()


@lru_cache(maxsize=1 << 14)
def oddness(token: bytes) -> float:
    """The share of adjacent characters that no word has: near 0 for names, over 0.5 if random."""
    pairs = odd = 0
    for run in _RUN.findall(token):
        words = _WORD.findall(run)
        pairs += len(run) - 1
        odd += sum(min(len(one), len(other)) < 3 for one, other in pairwise(words))
        for word in words:
            if not word.isdigit():
                odd += sum(pair not in _USUAL for pair in pairwise(word.lower()))
    return odd / max(pairs, 1)
