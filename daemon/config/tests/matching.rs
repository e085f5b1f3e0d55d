//! Which rule a process falls under.

use hugepaged_config::{Config, Environment, PodNames, ProcessInfo, RuleMatch, Scope};
use hugepaged_policy::Mode;
use proptest::prelude::*;

fn match_rules(config: &str, info: &ProcessInfo, scope: Scope) -> RuleMatch {
    Config::parse("test", config).unwrap().match_rules(info, scope)
}

fn server(comm: &str, unit: &str) -> ProcessInfo {
    ProcessInfo {
        comm: comm.into(),
        exe: format!("/usr/bin/{comm}"),
        cmdline: format!("{comm} -Xmx4g -jar search.jar"),
        uid: 120,
        user: Some("app".into()),
        cgroup: format!("/system.slice/{unit}"),
        pod_names: None,
        env: Environment::pick(
            "X=HUGE=no\0HUGE=on=1\0HUGE=off\0EMPTY=\0",
            &["HUGE", "EMPTY", "UNSET"].map(String::from).into(),
        ),
    }
}

#[test]
fn each_matcher_tells_processes_apart() {
    let java = server("java", "search.service/worker");
    for (matcher, matches) in [
        ("unit = 'search'", true),
        ("env = 'HUGE'", true),
        ("env = 'HUGE=on=1'", true),
        ("env = 'HUGE=on*'", true),
        ("env = 'HUGE=on'", false),
        ("env = 'HUGE=off'", false),
        ("env = 'HUGE=no'", false),
        ("env = 'EMPTY'", true),
        ("env = 'EMPTY='", true),
        ("env = 'EMPTY=?*'", false),
        ("env = 'UNSET=*'", false),
        ("unit = 'sea*'", true),
        ("unit = 'worker'", false),
        ("cgroup = 'system.slice/'", true),
        ("cgroup = '/system'", false),
        ("exe = '/usr/bin/java'", true),
        ("exe = 'java'", true),
        ("exe = '/opt/java'", false),
        ("comm = 'jav'", false),
        ("cmdline = '-jar search.jar'", true),
        ("cmdline = '-jar index.jar'", false),
        ("user = 'app'", true),
        ("user = 120", true),
        ("user = 'app'\ncomm = 'python'", false),
    ] {
        let rule_match = match_rules(&format!("[[rule]]\n{matcher}"), &java, Scope::Service);
        let expected = if matches { Mode::Manage } else { Mode::Observe };
        assert_eq!(rule_match.settings.mode, expected, "{matcher}");
    }
}

#[test]
fn a_user_cannot_pose_as_a_system_unit() {
    let cgroup = "/user.slice/user-7.slice/user@7.service/app.slice/search.service".into();
    assert_eq!(ProcessInfo { cgroup, ..ProcessInfo::default() }.unit(), Some("user@7.service"));
}

#[test]
fn the_default_mode_is_for_the_service_only() {
    let mode = |scope| {
        match_rules("defaults.mode = 'ignore'", &server("java", "a.service"), scope).settings.mode
    };
    assert_eq!([mode(Scope::Service), mode(Scope::Descendant)], [Mode::Ignore, Mode::Manage]);
}

#[test]
fn redis_is_managed_only_when_named() {
    let redis = server("redis-server", "cache.service");
    for (config, scope, left_alone) in [
        ("defaults.mode = 'manage'", Scope::Service, true),
        ("[[rule]]\nmode = 'manage'", Scope::Service, true),
        ("[[rule]]\nunit = '*.service'", Scope::Service, true),
        ("[[rule]]\ncgroup = '/system.slice'", Scope::Service, true),
        ("", Scope::Descendant, true),
        ("", Scope::Named, false),
        ("[[rule]]\nunit = 'cache'", Scope::Service, false),
        ("[[rule]]\nmode = 'manage'\n[[rule]]\ncomm = 'redis*'", Scope::Service, false),
    ] {
        assert_eq!(
            match_rules(config, &redis, scope).settings.left_alone,
            left_alone,
            "{config} {scope:?}"
        );
    }
}

const UID: &str = "0b5f3c1e-7a52-4d0c-9e11-5c2f8a9d6b34";
const ID: &str = "4f1c9a7be2d03c5a6e8f7b1d2c3a4e5f60718293a4b5c6d7e8f9012345678abc";

fn is_matched(matcher: &str, cgroup: &str, pod_names: Option<PodNames>) -> bool {
    let cgroup =
        cgroup.replace("UID_", &UID.replace('-', "_")).replace("UID", UID).replace("ID", ID);
    let info = ProcessInfo { cgroup, pod_names, ..ProcessInfo::default() };
    match_rules(&format!("[[rule]]\n{matcher}"), &info, Scope::Service).rule.is_some()
}

#[test]
fn pods_and_containers_are_found_in_each_of_the_kubelets_layouts() {
    for (cgroup, qos) in [
        ("/kubepods/podUID/ID", "guaranteed"),
        ("/kubepods/besteffort/podUID/crio-ID", "besteffort"),
        ("/kubepods.slice/kubepods-podUID_.slice/crio-ID.scope/container", "guaranteed"),
        (
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podUID_.slice/cri-containerd-ID.scope",
            "Burstable",
        ),
        (
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podUID_.slice/docker-ID.scope",
            "guaranteed",
        ),
    ] {
        let all = format!("pod = '{UID}'\ncontainer = '{}'\nqos = '{qos}'", &ID[..12]);
        assert!(is_matched(&all, cgroup, None), "{cgroup}");
        assert_eq!(is_matched("qos = 'besteffort'", cgroup, None), qos == "besteffort");
        for other in ["pod = '0b*'", "container = '4f'", "container = '4f1c9a7be2d1'"] {
            assert!(!is_matched(other, cgroup, None), "{other} in {cgroup}");
        }
    }
}

#[test]
fn only_a_runtimes_own_cgroups_hold_containers() {
    for (cgroup, is_container) in [
        ("/docker/ID", true),
        ("/system.slice/docker-ID.scope", true),
        ("/machine.slice/libpod-ID.scope/container", true),
        ("/machine.slice/libpod-conmon-ID.scope", false),
        ("/machine.slice/machine-libpod_pod_ID.slice/libpod-ID.scope/container", true),
        ("/machine.slice/machine-libpod_pod_ID.slice/libpod-conmon-ID.scope", false),
        ("/libpod_parent/libpod-ID", true),
        ("/libpod_parent/ID/libpod-ID", true),
        ("/libpod_parent/ID/conmon", false),
        ("/machine.slice/machine-qemu.scope/libpod-ID.scope", false),
        ("/user.slice/user-7.slice/user@7.service/kubepods/podUID/ID", false),
        ("/system.slice/app.service/docker-ID.scope", false),
    ] {
        assert_eq!(is_matched("container = '*'", cgroup, None), is_container, "{cgroup}");
        assert!(!is_matched("pod = '*'", cgroup, None), "{cgroup}");
    }
}

#[test]
fn the_kubelets_log_links_give_names() {
    let link = format!("search-7d4b9-x2x_prod_query-server-{ID}.log");
    let (id, names) = PodNames::of_log(&link).unwrap();
    assert_eq!(id, ID);
    for (matcher, matches) in [
        ("pod = 'prod/search-*'", true),
        ("pod = 'search-*'\ncontainer = 'query-server'", true),
        ("pod = 'test/*'", false),
        ("pod = 'pro*'", false),
        ("container = 'server'", false),
    ] {
        assert_eq!(
            is_matched(matcher, "/kubepods/podUID/ID", Some(names.clone())),
            matches,
            "{matcher}"
        );
    }
}

#[test]
fn a_common_container_name_does_not_name_redis() {
    let pod_names = Some(PodNames { pod: "shop/cache-0".into(), container: "app".into() });
    let redis = ProcessInfo { pod_names, ..server("redis-server", "kubelet.service") };
    for (matcher, left_alone) in [("container = 'app'", true), ("pod = 'cache-0'", false)] {
        let rule_match = match_rules(&format!("[[rule]]\n{matcher}"), &redis, Scope::Service);
        assert_eq!((rule_match.rule.is_some(), rule_match.settings.left_alone), (true, left_alone));
    }
}

/// Whether the pattern matches some start of the text, by the definition.
fn matches_start(pattern: &[char], text: &[char]) -> bool {
    match (pattern, text) {
        ([], _) => true,
        (['*', rest @ ..], _) => (0..=text.len()).any(|skip| matches_start(rest, &text[skip..])),
        ([wanted, rest @ ..], [found, text @ ..]) => {
            (*wanted == '?' || wanted == found) && matches_start(rest, text)
        }
        (_, []) => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 5000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn cmdline_matches_any_part_of_the_arguments(pattern in "[aé*?]{1,5}", cmdline in "[aéb*]{0,8}") {
        let [wanted, text] =
            [&format!("*{pattern}"), &cmdline].map(|text| text.chars().collect::<Vec<_>>());
        let info = ProcessInfo { cmdline, ..ProcessInfo::default() };
        let rule_match = match_rules(&format!("[[rule]]\ncmdline = '{pattern}'"), &info, Scope::Service);
        prop_assert_eq!(rule_match.rule.is_some(), matches_start(&wanted, &text));
    }
}

#[test]
fn a_variable_needs_a_plain_name_and_its_value_is_never_shown() {
    for matcher in ["=1", "*", "HUGE?=1", "HUGE = 1", "$HUGE"] {
        let error = Config::parse("test", &format!("[[rule]]\nenv = '{matcher}'")).unwrap_err();
        assert!(error.cause.contains("NAME=PATTERN"), "{error}");
    }
    assert!(!format!("{:?}", server("java", "a.service")).contains("on=1"));
}
