rule give_verdict:
    """Verify, report, and fail unless every required row passed. It has no output, so it always runs."""
    input:
        markers=ancient(all_markers),
    localrule: True
    run:
        session.give_verdict()
