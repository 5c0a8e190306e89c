"""The `verl.plugins` entry point, which `import verl` loads in the driver and in every worker."""

import logging
from functools import partial


def _register() -> None:
    from verl.trainer.ppo.core_algos import register_adv_est, register_policy_loss

    import objectives_core as oc
    from objectives_verl.algorithms import PREFIX, advantages, policy_loss

    # Objectives that do not fit are registered too, so that selecting one says why.
    for key, name in {PREFIX: None, **{f"{PREFIX}/{name}": name for name in oc.names()}}.items():
        register_policy_loss(key)(partial(policy_loss, name))
        register_adv_est(key)(partial(advantages, name))


try:
    _register()
except Exception:
    # verl would report it at debug level only.
    logging.getLogger(__name__).exception("objectives-verl could not register its losses.")
    raise
