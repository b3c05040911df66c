use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::fixture::outcome;

fn nest(open: &str, core: &str, close: &str, depth: usize) -> String {
    format!("{}{core}{}", open.repeat(depth), close.repeat(depth))
}

const NESTINGS: [(&str, &str, &str); 12] = [
    ("(", "true", ")"),
    ("[", "true", "]"),
    ("{1:", "true", "}"),
    ("dyn(", "true", ")"),
    ("true?true:", "true", ""),
    ("cel.bind(x,true,x&&", "true", ")"),
    ("[1].all(x,", "true", ")"),
    ("", "1", "+1"),
    ("", "''", ".trim()"),
    ("", "device.driver", ".a"),
    ("optional.none().orValue(", "true", ")"),
    ("", "optional.none()", ".or(optional.none())"),
];

#[test]
fn a_selector_may_be_10_kib_long() {
    assert_eq!(outcome(&format!("{:10240}", "true")), "true");
    let refusal = outcome(&format!("{:10241}", "true"));
    assert_eq!(refusal, "refused: it is longer than 10240 bytes");
}

#[test]
fn nesting_is_refused_before_it_overflows_the_stack() {
    for (open, core, close) in NESTINGS {
        let at = |depth| outcome(&nest(open, core, close, depth));
        assert!(!at(30).starts_with("refused"), "{open}{core}{close}");
        for depth in [48, 96, 98, 100] {
            at(depth);
        }
        for depth in [120, 10_000 / (open.len() + close.len()) - 20] {
            let refusal = "refused: it is nested too deeply";
            assert_eq!(at(depth), refusal, "{open}{core}{close}");
        }
    }
    assert_eq!(outcome(&nest("!", "true", "", 10_000)), "true");
}

#[test]
fn long_honest_selectors_are_within_the_limits() {
    let uuids = (0..220).map(|n| format!("'GPU-{n:036}'"));
    let uuids = uuids.collect::<Vec<_>>().join(",");
    for expression in [
        format!("GPU.uuid in [{uuids}]"),
        format!("[{uuids}].exists(u, u == GPU.uuid)"),
        format!("sets.contains([{uuids}], [GPU.uuid])"),
        "GPU.uuid.matches('^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$')".into(),
        vec!["GPU.index == 9"; 180].join(" || "),
        "lists.range(2000).map(i, i * 2).exists(i, i < 0)".into(),
    ] {
        assert_eq!(outcome(&expression), "false", "{expression:.80}");
    }
}

#[test]
fn runaway_work_is_cut_short_and_cannot_be_ignored() {
    let long = format!("'{}'", "a".repeat(3000));
    for work in [
        nest("[0,1,2,3,4,5,6,7,8,9].all(x,", "true", ")", 9),
        nest("device.all(x,", "true", ")", 12),
        format!(
            "[{long}]{}.size() > 0",
            ".map(s,s+s+s+s+s+s+s+s)".repeat(12)
        ),
        format!("[1]{}.size() > 0", ".map(x,[x,x,x,x,x,x,x,x])".repeat(12)),
        format!(
            "[1]{} == []",
            ".map(device,[device,device,device,device])".repeat(20)
        ),
        format!("cel.bind(s, {long}, s.replace('', s).replace('', s) != '')"),
        format!("cel.bind(s, {long}, s.split('').join(s) != '')"),
        format!("cel.bind(s, {long}, s.findAll('a.*b|a') != [])"),
        format!("{long}.matches('(a?){{900}}b')"),
        format!("cel.bind(v, semver('1.0.0-' + {long}), lists.range(900).all(i, v == v))"),
        "lists.range(900).all(i, !''.matches('a{900}' + string(i)))".into(),
        "lists.range(20000).distinct() != []".into(),
        "cel.bind(l, lists.range(20000), sets.equivalent(l, l))".into(),
    ] {
        let error = "error: it costs more than 100000 steps";
        assert_eq!(outcome(&format!("{work} || true")), error, "{work:.80}");
    }
}

#[test]
fn a_huge_pattern_or_range_is_never_built() {
    let refusal = outcome("''.matches('((a{999}){999}){999}')");
    assert!(refusal.starts_with("refused: invalid regular"), "{refusal}");
    assert!(outcome("lists.range(9999999999) == []").starts_with("error"));
}

#[test]
fn a_selector_that_runs_for_every_gpu_has_a_smaller_budget() {
    let work = "lists.range(9000).all(i, i >= 0)";
    assert_eq!(outcome(&format!("GPU.uuid != '' && {work}")), "true");
    let error = outcome(&format!("GPU.uuid.size() > 0 && {work}"));
    assert!(error.starts_with("error: it costs more than"), "{error}");
}

const VALUES: &str = "0 -1 9223372036854775807 -9223372036854775808 2u 0.5 'é' '' b'a' null true x \
    [] [1,2] ['a'] {} {'a':1} device GPU MEMORY GPU.driverVersion GPU.?index optional.none()";

const FORMS: &str = "A+B A-B A/B A%B A<B A==B (A)in(B) A||B A[B] A[?B] {A:B} [?A,B] A?B:A -A A.uuid==B \
    has(A.a) A.?a A.orValue(B) A.or(B) A.map(x,B) A.all(x,y,B) A.sortBy(x,B) A.optMap(x,B) \
    cel.bind(x,A,B) A.transformMapEntry(x,y,B) A.substring(B) A.charAt(B) A.indexOf('',B) \
    A.lastIndexOf('a',B) A.split('',B) A.slice(B,B) A.flatten(B) A.join(B) A.findAll('',B) A.add(B) \
    A.sum() A.min() A.sort() '%s%d'.format([A,B]) int(A) string(A) type(A) sets.contains(A,B)";

fn any_expression() -> impl Strategy<Value = String> {
    let words = |text: &'static str| select(text.split_whitespace().collect::<Vec<_>>());
    let values = words(VALUES).prop_map(String::from);
    values.prop_recursive(2, 8, 2, move |inner| {
        (words(FORMS), inner.clone(), inner).prop_map(|(form, a, b)| {
            let fill = |c| match c {
                'A' => format!("({a})"),
                'B' => format!("({b})"),
                other => other.to_string(),
            };
            form.chars().map(fill).collect()
        })
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    /// A panic would end the controller.
    #[test]
    fn no_mix_of_types_panics(expression in any_expression()) {
        outcome(&format!("cel.bind(x, 1, {expression})"));
    }

    #[test]
    fn no_text_panics(text in r#"[a-c0-9 .,:?!<=&|+'"\\(){}\[\]é\n-]{0,24}"#) {
        outcome(&text);
    }
}
