"""Imported by the fork server, so that no rank has to do these."""

import make_deepspeed_cases

make_deepspeed_cases.warm_up()
