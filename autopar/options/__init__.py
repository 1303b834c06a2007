"""What users can ask for, as frozen records that check their own fields.

strategy.py  `Strategy` and its sections
sections.py  the constructor and the checks that those share
hardware.py  `Hardware`: the rates of a kind of device, and those of this machine
choice.py    `Choice`: a mesh, a strategy and shardings, and its JSON file
"""
