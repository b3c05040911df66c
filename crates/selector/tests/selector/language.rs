use crate::fixture::outcome;

#[test]
fn each_case_has_its_answer() {
    let cases = include_str!("cases.txt").lines();
    let cases = cases.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut wrong = Vec::new();
    for case in cases {
        let (expression, expected) = case.split_once(" => ").unwrap();
        let (kind, words) = expected.split_once(": ").unwrap_or((expected, ""));
        let actual = outcome(expression);
        if !actual.starts_with(kind) || !actual.contains(words) {
            wrong.push(format!("{case}\n    but: {actual}"));
        }
    }
    assert!(wrong.is_empty(), "\n{}", wrong.join("\n"));
}

#[test]
fn an_error_is_one_short_line() {
    for expression in [
        format!("semver('a\\n{}').major() == 1", "é".repeat(4000)),
        format!("{{'a': true}}['\\n{}']", "b".repeat(4000)),
        "1 +\n+\n)".into(),
    ] {
        let message = outcome(&expression);
        assert!(message.contains(": "), "{message}");
        assert!(message.len() < 200 && !message.contains('\n'), "{message}");
    }
}
