"""What the client takes and returns. Amounts are millicores for CPU and whole units, such as bytes, for the rest."""

# ruff: noqa: F403
from berth._types.arguments import *
from berth._types.explanations import *
from berth._types.files import *
from berth._types.fleet import *
from berth._types.jobs import *
from berth._types.moves import *
from berth._types.records import *
from berth._types.sharing import *
from berth._types.states import *
