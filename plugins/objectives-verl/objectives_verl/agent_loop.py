"""Sample from a row's token ids, so that verl's prompts are exactly the native loop's."""

import json
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.profiler import simple_timer


class TokenIdsLoop(AgentLoopBase):  # type: ignore[misc]
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        prompt = json.loads(row["extra_info"]["row"])["ids"]
        options = sampling_params | json.loads(row["extra_info"]["sampling"])
        metrics: dict[str, float] = {}
        with simple_timer("generate_sequences", metrics):
            sample = await self.server_manager.generate(
                request_id=uuid4().hex, prompt_ids=prompt, sampling_params=options
            )
        # The reward manager adds these fields to the `extra_info` of the reward function.
        fields = {"completion_ids": list(sample.token_ids), "turn_scores": [], "tool_rewards": []}
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=sample.token_ids,
            response_mask=[1] * len(sample.token_ids),
            response_logprobs=sample.log_probs,
            num_turns=2,
            metrics=metrics,
            extra_fields=sample.extra_fields | fields,
        )
