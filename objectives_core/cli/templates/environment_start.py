import objectives_core as oc


class MyObjective(oc.Environment):
    """Guess a number, and be told whether it is higher or lower."""

    name = "my-objective"

    def reset(self, secret: int, highest: int) -> str:
        # The parameters are columns of the data. Each episode has its own instance.
        self.secret, self.guesses_left = secret, highest.bit_length()
        return f"Guess my number, from 1 to {highest}. Reply with the number alone."

    def step(self, action: str) -> tuple[str, float, bool]:
        """Return the next user turn, a reward, and whether the episode is over."""
        self.guesses_left -= 1
        try:
            guess = int(action.strip().rstrip("."))
        except ValueError:  # The model may write anything, and an exception would stop the run.
            return "Reply with the number alone.", 0.0, self.guesses_left == 0
        if guess == self.secret:
            return "Right.", 1.0, True
        return "Higher." if guess < self.secret else "Lower.", 0.0, self.guesses_left == 0


@oc.hookimpl
def environments() -> list[type[oc.Environment]]:
    return [MyObjective]
