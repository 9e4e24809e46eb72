from functools import partial

import attrs

from .._base.extras import needs_extra
from ..protocols import Emit, ForeignTurn, ModelResponse
from ..protocols.bridge import runs_on_trio
from ._options import AgentOptions


@attrs.frozen(kw_only=True, eq=False, repr=False)
class AcpEngine(AgentOptions):
    """Runs `command` as an agent that speaks the Agent Client Protocol on stdio, one process for each loop.

    - `env`: added to the few variables that it inherits, such as `PATH` and `HOME`.
    - `cwd`: where it works. The default is the session's workspace, or else the current directory.
    - `auth`: the id of the way in which it logs in. By default one is chosen, if it asks, by the keys in `env`.
    - `start_timeout`: seconds in which it has to start and open its session.
    - `cancel_timeout`: seconds in which it has to obey a cancel, or be killed.
    - `max_idle`: how many children that have finished keep their process, in one session.
    - `max_bytes`: the size of one line from it, and of its text in one turn.
    """

    def __attrs_post_init__(self) -> None:
        with needs_extra("acp"):  # now, since the import would hold up every session later
            import acp  # noqa: F401

    @runs_on_trio
    async def prompt(self, turn: ForeignTurn, emit: Emit) -> ModelResponse:
        """Have the loop's agent take one turn, starting it if need be. `ModelError` if it fails.

        Cancelling this sends the agent a cancel, and kills it if it has not obeyed within `cancel_timeout`.
        """
        from ._pool import open_pool

        pool = await turn.resource(self, partial(open_pool, self))
        return await pool.prompt(turn, emit)
