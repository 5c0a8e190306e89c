from . import interop as interop
from .api import Run as Run, evaluate as evaluate, train as train
from .backends.hf_trainer import ObjectiveTrainer as ObjectiveTrainer
from .contract.callback import Callback as Callback, Step as Step
from .contract.environment import Environment as Environment
from .contract.hooks import hookimpl as hookimpl
from .contract.loss import Loss as Loss
from .contract.model import Model as Model
from .contract.objective import Objective as Objective
from .contract.pattern import Pattern as Pattern
from .contract.rewards import Rewards as Rewards
from .contract.sampler import (
    Sample as Sample,
    Sampler as Sampler,
    SampleRequest as SampleRequest,
    SamplerSetup as SamplerSetup,
)
from .contract.schema import (
    Completion as Completion,
    CompletionList as CompletionList,
    Flag as Flag,
    Number as Number,
    NumberList as NumberList,
    PerToken as PerToken,
    Prompt as Prompt,
    Schema as Schema,
    Shared as Shared,
    SkipRow as SkipRow,
    Text as Text,
    Transcript as Transcript,
    column as column,
)
from .contract.services import (
    Log as Log,
    MoreRows as MoreRows,
    Progress as Progress,
    SkipBatch as SkipBatch,
)
from .contract.setup import Setup as Setup
from .contract.standard import Demonstrations as Demonstrations, Pairs as Pairs
from .contract.tokens import Tokens as Tokens
from .errors import TrainingError as TrainingError, UsageError as UsageError
from .registry import get as get, names as names
from .registry.precedence import giving_way as giving_way
from .testing.checks import checks as checks
from .tools.generate import generate as generate
