"""Ctrl-C during `heal`: the first ends the training and keeps its work, and the second aborts."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from selfhealing._internal.progress.checkpoints import active_checkpoints
from selfhealing._internal.progress.display import say


class Interruption(ExitStack):
    """Watches for the first Ctrl-C from the start of training until it is closed.

    Before training there is nothing to keep, so Ctrl-C aborts at once.
    """

    stopped_training = _is_training = False

    @contextmanager
    def of_training(self) -> Iterator[None]:
        """End the block quietly at Ctrl-C. Its checkpoint stays, so the same call resumes."""
        if self._is_training:  # the outer block ends too
            yield
            return
        self._is_training = True
        try:
            yield
        except KeyboardInterrupt:
            if self.stopped_training:
                raise
            self.stopped_training = True
            if checkpoints := active_checkpoints.get():
                checkpoints.keep()
            say("Training has stopped, and the controller is being checked. Ctrl-C again aborts.")
        else:
            self._spare_the_checks()
        finally:
            self._is_training = False

    def _spare_the_checks(self) -> None:
        """Let one Ctrl-C pass after a whole training, unless the caller has a handler for it."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return

        def let_pass(*_: Any) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            say("Training is over, and the controller is being checked. Ctrl-C again aborts.")

        signal.signal(signal.SIGINT, let_pass)
        self.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
