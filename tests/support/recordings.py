"""Taking a recording apart, and putting it together again."""

from contextlib import closing

from tpusim.recording import container
from tpusim.recording.reading import open_recording


def stored_tracks(path):
    """Each as one Records."""
    tracks = []
    with open_recording(path) as recording:
        for track in recording.tracks:
            merged, chunks = container.messages().Records(), list(recording.chunks(track))
            for chunk in chunks:
                merged.MergeFrom(chunk)
            merged.literals = b"".join(chunk.literals for chunk in chunks)
            tracks.append(merged)
    return tracks


def rewritten(path, tracks):
    """The bytes of a recording of these records, with sound checksums, as a later release would write it."""
    with closing(container.RecordingWriter(path)) as writer:
        for records in tracks:
            writer.open_track()(records, True)
    return path.read_bytes()
