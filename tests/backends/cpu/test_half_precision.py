"""The software float16 conversions, which targets without F16C use."""


def test_float16_without_f16c_matches_rounded_float32(run_script):
    script = """
        all_values = np.arange(2**16, dtype=np.uint16).view(np.float16)
        loss_and_gradient = ce.value_and_grad(ce.sigmoid_cross_entropy)
        options = {"reduction": "none", "sample_weight": np.geomspace(1e-3, 1e6, 2**16, dtype="f")}
        actual, expected = (
            loss_and_gradient(logits, all_values < 1, **options)
            for logits in (all_values, all_values.astype(np.float32))
        )
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(actual[0], expected[0])
            np.testing.assert_array_equal(actual[1], expected[1].astype(np.float16))
        print("equal")
    """
    assert run_script(script, NUMBA_CPU_NAME="generic") == ["equal"]
