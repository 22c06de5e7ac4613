import sys
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "sdk"))

import app
from recipec.testing import FakeHost


class DescribeTest(unittest.TestCase):
    def test_each_character_has_one_id(self) -> None:
        tokenizer = FakeHost().run_plugin(app.describe, alphabet="abba")["tokenizer"]
        self.assertEqual(tokenizer["vocab_size"], 4)
        self.assertEqual(tokenizer["special"], {"unk": 2, "eos": 3})
