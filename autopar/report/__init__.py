"""What users see of a step. In: the compiler's `Lowered`. Out: a `Plan`, as data, text and HTML.

plan.py          `Plan`, and the tables that it prints
figures.py       collectives, fallbacks, each stage's work and the idle time
warnings.py      what is wasteful in a plan
layers.py        the names of the layers on each stage
rank_program.py  what one device runs
profile.py       when each job ran
text.py          tables as text; html.py the same for notebooks, and units.py their numbers
"""
