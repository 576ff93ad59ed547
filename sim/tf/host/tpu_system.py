"""Initialising the TPU system and shutting it down. Variables keep their values through both."""

from tpusim.runtime.session import Session
from tpusim.tf.host.embedding import EmbeddingEngine


class TpuSystem:
    """A session has one: `session.state(TpuSystem)`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._is_shut_down = False

    def initialize(self) -> None:
        self._session.state(EmbeddingEngine).reset()
        if self._is_shut_down:  # Not before, since a thread may still be reading the last of an outfeed.
            for finding in self._session.unread_entries():
                self._session.machine.ledger.note(finding)
            self._session.machine.empty_feeds()
        self._is_shut_down = False

    def shut_down(self) -> None:
        self._session.state(EmbeddingEngine).reset()
        self._is_shut_down = True
