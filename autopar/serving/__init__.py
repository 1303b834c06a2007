"""Exports functions, runs them without their source, and generates text.

`export` takes a step, or a `Generator`, and writes an artifact: a folder with a manifest,
executables with their StableHLO, and weights. `load_exported` turns that folder back into a
callable or a `Generator`. `generate` takes a `Generator` and prompts, and gives new tokens.

Exporting and loading:
    export.py            `export`: reads the options, and plans an executable for each bucket
    dimensions.py        dynamic dimensions: their names, buckets and padding
    from_plan.py         a plan, or a one-device trace with symbolic sizes, as an `Executable`
    symbols.py           symbolic sizes, and the check that no Python branch depends on one
    statics.py           digests of static values, to compare a call with the exported one
    treedef_json.py      the result's pytree as JSON
    artifact.py          the folder's format, with its writer and its reader
    load.py              `load_exported`
    loaded.py            `LoadedFunction`: checks and pads a call's arguments, and runs it
    runner.py            binds an executable to weights that stay on the devices

Generating:
    generator.py         `Generator`: rounds the sizes of a request, and caches what it compiled
    decoder.py           plans the model's `decode`, for prefill and for single tokens
    generate.py          `generate`: the loop over micro-batches of sequences
    sampling.py          the next token, from the logits
    stored_generator.py  exports and loads a `Generator`

Quantizing, for both:
    quantize.py          chooses the weights, and converts them to int8
    int8.py              rewrites a traced program to read those weights
"""
