"""The replication pipeline: Read, Dispatch, Plan, Apply. The main stream and each catch-up run one."""

from __future__ import annotations

import logging
import threading

from walbeam.errors import Feature, RestartNeeded, TransientError, WalbeamError
from walbeam.io import spill
from walbeam.io.postgres.connections import Interrupted
from walbeam.io.source import slots
from walbeam.io.source.publications import base_types
from walbeam.io.state.lease import end_backends
from walbeam.io.stream import Stream, StreamPlan
from walbeam.io.target.deadlocks import Watchdog
from walbeam.pipelines.context import Context
from walbeam.protocol.lsn import format_lsn

log = logging.getLogger(__name__)

_LONGEST_STOP_S = 3.0


class Restarts:
    """What the restarts of one slot's streams have ruled out."""

    def __init__(self) -> None:
        self.without: frozenset[Feature | int] = frozenset()
        self._position: int | None = None

    def note(self, restart: RestartNeeded, position: int) -> TransientError | None:
        """A second restart at one position is a failure, which this gives."""
        self.without |= restart.without
        is_repeated, self._position = position == self._position, position
        if is_repeated:
            return TransientError(f"The stream cannot get past {format_lsn(position)}. {restart}")
        log.info("%s Restarting the stream.", restart)
        return None


class Follower:
    """A stream, and the thread that runs its pipeline. The methods are for the supervising thread."""

    def __init__(self, context: Context, plan: StreamPlan, name: str) -> None:
        self.error: BaseException | None = None
        self.waits: list[str] = []
        self.ended = False
        self._context = context
        self._name = name
        work = context.rewrite
        self._types = base_types(context.source) if work else {}
        with slots.acquiring(plan.slot):
            slots.free_slot(context.source, plan.slot)
        self.stream = Stream(plan)
        try:  # only now, since no one else can move a slot that is being read
            slots.check_slot(context.source, plan.slot, plan.position, plan.way_out)
        except BaseException:
            self.stream.confirm_limit = 0
            self.stream.close()
            raise
        if work and work.change_log:
            from walbeam.io.changelog.outbox import Recorder

            recorder, applier = Recorder(plan.subscription.name, plan.slot, self._types), self.stream.applier
            applier.after_section, applier.before_commit = recorder.after_section, recorder.before_commit
        self._watchdog = Watchdog(context.store, lambda xid: slots.fate_of(context.source, xid))
        self._thread = threading.Thread(target=self._follow, name=name, daemon=True)

    def start(self) -> None:
        self.stream.start()
        self._thread.start()

    def watch(self) -> None:
        """Look for deadlocks, and tell the stream what only the publisher knows."""
        source, stream = self._context.source, self.stream
        try:
            self.waits = self._watchdog.inspect(self.stream.applier.writers())
        except WalbeamError as error:
            stream.fail(error)
        for xid in stream.transactions.long_held_xids():
            if slots.fate_of(source, xid) == "committed":
                stream.transactions.note_committed(xid)
        is_awaited = slots.names_synchronous_standby(source, stream.application_name)
        stream.reader.is_awaited.set() if is_awaited else stream.reader.is_awaited.clear()

    def close(self) -> None:
        """After this, the stored position is final, and nothing of the stream holds a lock or a file."""
        backends = self.stream.close()
        if self._thread.ident:
            self._thread.join(_LONGEST_STOP_S)
            if self._thread.is_alive():  # it can no longer reach a writer
                log.warning("A step of the pipeline has not returned for %.0f s. Going on without it.", _LONGEST_STOP_S)
        spill.remove_matching(self.stream.spill_prefix)
        end_backends(self._context.store.connection, backends)

    def _follow(self) -> None:
        stream = self.stream
        try:
            try:
                from walbeam.pipelines import graphs

                graphs.follow(self._context, self._name, stream, self._types)
            except Exception as error:
                stream.fail(error)
            stream.finish()
        except BaseException as error:
            self.error = None if isinstance(error, Interrupted) else error
        finally:
            stream.close()
            self.ended = True
            self._context.wake.set()
