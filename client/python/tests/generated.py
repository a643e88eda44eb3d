"""Small seeded scripts: state of many kinds, with aliases, that calls reach in many ways.

The caller changes its state only before its first call, since a forked worker would see no later change.
"""

import random
import re

HEAD = """\
import collections, contextlib, dataclasses, enum, functools, sys, threading, types
from pools import Pool, show

def apply(function, *args):
    return function(*args)

def start(function):
    with contextlib.suppress(IndexError):
        function(0)

def retried(function):
    @functools.wraps(function)
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args), wrapper.calls
    wrapper.calls = 0
    return wrapper
"""

# A definition of N that holds the list V, and the expression that then leads to that list.
HOLDERS = [
    ("N = V", "N"),
    ("N = {'a': 1, 'it': V}", "N['it']"),
    ("N = (0, [V])", "N[1][0]"),
    ("N = collections.deque([V])", "N[0]"),
    ("N = collections.defaultdict(lambda: None, it=V)", "N['it']"),
    ("N = types.SimpleNamespace(it=V, lock=threading.Lock())", "N.it"),
    ("N = {'it': V}\nN['self'] = N", "N['self']['it']"),
    ("class N:\n    it = V", "N.it"),
    ("class N_base:\n    it = V\nclass N(N_base):\n    def get(self): return super().it", "N().get()"),
    ("class N_meta(type):\n    it = V\nclass N(metaclass=N_meta): pass", "N.it"),
    ("class N_type:\n    __slots__ = ['it']\nN = N_type()\nN.it = V", "N.it"),
    ("@dataclasses.dataclass(frozen=True, slots=True)\nclass N_type:\n    it: list\nN = N_type(V)", "N.it"),
    ("N = collections.namedtuple('N_type', 'it')(V)", "N.it"),
    ("class N(enum.Enum):\n    A = 1\nN.A.it = V", "N(1).it"),
    ("def N(it=V): return it", "N()"),
    ("def N(*, it=V): return it", "N()"),
    ("def N(): pass\nN.it = V", "N.it"),
    ("N = (lambda it: lambda: it)(V)", "N()"),
    ("N = functools.partial(lambda it: it, V)", "N()"),
    ("N = {'it': V}.get", "N('it')"),
    ("N_it = V\nclass N:\n    @property\n    def it(self): return N_it", "N().it"),
    ("N_it = V\n@functools.cache\ndef N(): return N_it", "N()"),
    ("N = V", "globals()['N']"),
    ("N = V", "eval('N')"),
    ("N = V", "sys.modules[__name__].N"),
]

BODIES = [
    "A.append(x)\n    return len(B)",
    "return A is B, [it for it in A]",
    "A.clear()",
    "global total\n    total += x + len(A)\n    return total",
    "def inner(): return len(A) + total\n    return inner()",
    "A.extend(B[:2])\n    return B[x]",
]

# A definition of N around a body, and the expression for the callable.
CALLABLES = [
    ("def N(x):\n    BODY", "N"),
    ("@retried\ndef N(x):\n    BODY", "N"),
    ("@functools.lru_cache(2)\ndef N(x):\n    BODY", "N"),
    ("def N(_, x):\n    BODY", "functools.partial(N, [])"),
    ("def N(x):\n    BODY", "functools.partial(apply, N)"),
    (
        "class N:\n  def run(self, x):\n    self.n = vars(self).get('n', 0) + 1\n    x += self.n\n    BODY",
        "N().run",
    ),
    ("class N:\n  @classmethod\n  def run(cls, x):\n    BODY", "N.run"),
    ("class N_type:\n  def __call__(self, x):\n    BODY\nN = N_type()", "N"),
]


def script(seed):
    choices = random.Random(seed)
    lines, places, callables = [HEAD, "total = 0"], [], []
    for number in range(choices.randint(4, 14)):
        value = choices.choice(places) if places and choices.random() < 0.6 else f"[{number}]"
        definition, place = (_named(it, f"v{number}") for it in choices.choice(HOLDERS))
        lines.append(definition.replace("V", value))
        places.append(place)
    for number in range(choices.randint(3, 9)):
        definition, expression = (_named(it, f"f{number}") for it in choices.choice(CALLABLES))
        body = choices.choice(BODIES).replace("A", "{0}").replace("B", "{1}")
        lines.append(definition.replace("BODY", body.format(*choices.choices(places, k=2))))
        callables.append(expression)
    lines += (f"{choices.choice(places)}.append('early')" for _ in range(2))
    options = f"initializer=start, initargs=[{choices.choice(callables)}]" if choices.random() < 0.3 else ""
    lines.append(f"with Pool({options}) as pool:")
    for _ in range(30):
        function, x = choices.choice(callables), choices.randint(0, 3)
        lines.append(f"    show(pool, {choices.choice(['', 'apply, '])}{function}, {x})")
    return "\n".join(lines)


def _named(text, name):
    return re.sub(r"\bN(?![a-z])", name, text)
