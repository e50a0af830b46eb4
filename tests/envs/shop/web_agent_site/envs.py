"""A fake WebShop. Like the real one, it samples prices while loading and stores baskets by session on a server."""

import os
import random
import sys
import time

PRODUCTS = ("mug", "lamp", "scarf")


class Server:
    def __init__(self, num_products):
        print("Loading products")
        instructions = [f"a red {name} under {random.random():.6f}" for name in PRODUCTS[:num_products]]
        self.goals = [{"instruction_text": instruction} for instruction in instructions]
        self.baskets = {}


class WebAgentTextEnv:
    def __init__(self, observation_mode, num_products, human_goals, server=None, session_prefix=""):
        assert observation_mode == "text" and human_goals
        self.server, self.prefix = server or Server(num_products), session_prefix

    def reset(self, session):
        self.goal, self.session, self.clickables = session, f"{self.prefix}{session}", ["search"]
        self.instruction_text = f"Instruction: {self.server.goals[session]['instruction_text']}"
        self.server.baskets[self.session], self.keywords = set(), ""
        return f"WebShop [SEP] {self.instruction_text} [SEP] Search", None

    @property
    def state(self):
        return {"url": f"{self.session}/{self.keywords}/{sorted(self.server.baskets[self.session])}"}

    def get_available_actions(self):
        return {"has_search_bar": self.clickables == ["search"], "clickables": self.clickables}

    def step(self, action):
        os.write(1, b'{"result": "noise from C, without an end of line')
        verb, _, argument = action.lower().rstrip("]").partition("[")
        basket = self.server.baskets[self.session]
        if argument in TEST_COMMANDS:
            return str(TEST_COMMANDS[argument]()), 0, False, None
        if verb == "search":
            self.keywords, self.clickables = argument, [*PRODUCTS, "red", "buy now"]
        elif argument == "buy now":
            return "Target: hidden", len(basket & {PRODUCTS[self.goal], "red"}) / 2, True, None
        elif argument in self.clickables:
            basket.add(argument)
        return f"Basket: {sorted(basket)}", 0, False, None


def crash_process():
    print("out of memory", flush=True)
    os._exit(7)


TEST_COMMANDS = {
    "crash": crash_process,
    "hang": lambda: time.sleep(60),
    "raise": lambda: 1 / 0,
    "pid": os.getpid,
    "modules": lambda: sorted({"jax", "jaxmem", "numpy"} & set(sys.modules)),
    "input": sys.stdin.read,
}
