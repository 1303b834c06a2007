"""Checkpoints on Orbax: atomic, versioned, and independent of any layout.

`save` takes a pytree and writes a folder: Orbax's files, and a manifest with their checksums.
`restore` checks such a folder and gives the pytree back, on any mesh. A save counts only once it is
complete and flushed, so a crash leaves the old checkpoint or the new. That depends on the order of
the flushes, renames and barriers in store.py, commits.py and folder.py.

    store.py      `save`: its steps, in order
    reading.py    `restore`, of our checkpoints and of Orbax's own
    commits.py    puts a finished save in place: by a rename, or in a bucket by its manifest
    leaves.py     converts a tree's leaves to what Orbax can store, and back
    orbax_io.py   sets Orbax up, and checks that what it wrote is complete
    folder.py     makes the manifest, replaces a folder safely, and verifies one before reading
    manifests.py  the manifest's format, version and checksums, which exports share
    meeting.py    barriers between processes, at which one's error is raised in all
    paths.py      folders on a file system or in a bucket
"""
