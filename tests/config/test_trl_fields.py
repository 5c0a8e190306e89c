"""Walk the fields of TRL's config classes: none is dropped, and none is harmless by default.

TRL is no dependency, so trl_fields.json has the fields that TRL 1.20 adds to `TrainingArguments`,
with their defaults. With TRL installed, running this file rewrites it.
"""

import dataclasses
import json
import re
from pathlib import Path

import pytest
from transformers import TrainingArguments

import objectives_core as oc
from objectives_trl.translation import trl
from objectives_trl.unread import HARMLESS

SNAPSHOT = Path(__file__).with_name("trl_fields.json")
TRAINERS = {name: f"{name.upper()}Config" for name in ("sft", "dpo", "kto", "grpo", "rloo")}
TRAINERS["reward"] = "RewardConfig"
SHARED = ("ModelConfig", "ScriptArguments", "DatasetMixtureConfig")
BASE = {"model_name_or_path": "m", "dataset_name": "owner/set", "num_train_epochs": 1}
CHANGED = {"dtype": "bfloat16", "disable_dropout": False}


def defaults_of(cls):
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(cls)
        if field.init
    }


def fields_of(trainer):
    snapshot, fields = json.loads(SNAPSHOT.read_text()), defaults_of(TrainingArguments)
    for name in (*SHARED, TRAINERS[trainer]):
        fields |= snapshot[name]
    return fields


def another_value(default):
    if isinstance(default, bool):
        return not default
    return 2 * default + 3 if isinstance(default, int | float) else "4"


def names_in(notes, phrase):
    return {word for note in notes if phrase in note for word in re.findall(r"\w+", note)}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_changed_field_is_applied_refused_reported_or_listed_as_harmless(trainer):
    before, _ = trl(BASE, trainer)
    unaccounted = set()
    for key, default in fields_of(trainer).items():
        try:
            settings, notes = trl(BASE | {key: CHANGED.get(key, another_value(default))}, trainer)
        except oc.UsageError as error:
            settings, notes = before, [f"It is not applied: {error}"]
        is_harmless = key in names_in(notes, "no effect here")
        assert not (is_harmless and settings != before), key
        is_reported = key in names_in(notes, "the result") | names_in(notes, "not applied")
        if not (settings != before or is_reported or key in HARMLESS):
            unaccounted.add((key, is_harmless))
    # These depend on a key that BASE leaves out, and would do nothing in TRL either.
    idle = {"streaming", "test_split_size", "use_bnb_nested_quant"}
    if trainer in ("grpo", "rloo"):
        idle |= {"train_sampling_strategy"}
    if trainer == "grpo":
        idle |= {"sapo_temperature_neg", "sapo_temperature_pos", "use_bias_correction_kl"}
        idle |= {"sync_ref_model"}
        endings = ("cap", "clip_max", "clip_min", "correction", "mode")
        idle |= {f"vllm_importance_sampling_{ending}" for ending in endings}
        idle |= {"vespo_k_neg", "vespo_k_pos", "vespo_lambda_neg", "vespo_lambda_pos"}
    assert unaccounted == {(key, True) for key in idle}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_trls_defaults_raise_no_alarm_when_they_are_written_out(trainer):
    fields = fields_of(trainer) | BASE
    if trainer in ("grpo", "rloo"):
        fields["disable_dropout"] = True
    _, notes = trl(fields, trainer)
    assert [note for note in notes if "the result" in note] == []


def test_an_unknown_key_is_never_harmless():
    _, notes = trl(BASE | {"added_next_year": False, "learning_rat": 1}, "sft")
    assert {"added_next_year", "learning_rat"} <= names_in(notes, "can change the result")


if __name__ == "__main__":
    import trl as installed

    inherited, lines = defaults_of(TrainingArguments).items(), []
    for name in (*SHARED, *TRAINERS.values()):
        added = [x for x in defaults_of(getattr(installed, name)).items() if x not in inherited]
        lines.append(f'"{name}": {json.dumps(dict(added))}')
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
