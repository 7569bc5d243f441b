import pytest

pytest.register_assert_rewrite("support")

import support  # noqa: E402

support.use_this_build()
