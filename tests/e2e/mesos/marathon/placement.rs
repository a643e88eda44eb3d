//! Constraints, roles and service ports.

use super::*;

#[test]
fn constraints_and_roles_choose_the_agents_and_hold_through_an_update() {
    let cluster = mesos_cluster(&[
        "--cpus 4 --label rack=r1 --label role=slave_public",
        "--cpus 4 --label rack=r1 --label role=inner",
        "--cpus 1 --label rack=r2 --label role=inner",
    ]);
    let marathon = Marathon::admin(&cluster);
    let racks = |id: &str, count| {
        let hosts = column(&marathon.settled(id, count)["tasks"], "host");
        let in_second = hosts.iter().filter(|host| *host == "c").count();
        (count - in_second, in_second)
    };
    let start = |id, count: usize, mut more: Value| {
        more["instances"] = count.into();
        more["cpus"] = 0.01.into();
        marathon.send("POST /v2/apps", app(id, "exec sleep 600", more), 201);
        racks(id, count)
    };
    assert_eq!(start("even", 6, json!({"constraints": [["rack", "GROUP_BY"]]})), (3, 3));
    assert_eq!(start("like", 2, json!({"constraints": [["rack", "LIKE", "r[2-9]"]]})), (0, 2));
    assert_eq!(start("apart", 2, json!({"constraints": [["rack", "UNIQUE"]]})), (1, 1));
    start("public", 3, json!({"acceptedResourceRoles": ["slave_public"]}));
    assert_eq!(column(&marathon.get("/v2/apps/public/tasks")["tasks"], "host"), ["a"; 3]);

    marathon.send("POST /v2/apps/apart/restart", Value::Null, 200);
    assert_eq!(racks("apart", 2), (1, 1));
    marathon.send("PUT /v2/apps/apart", json!({"instances": "3"}), 200);
    wait_until("the note", || {
        about(&cluster, "service status apart").stdout.contains("where its constraints allow")
    });
    assert_eq!(marathon.get("/v2/queue")["queue"][0]["count"], 1);
}

#[test]
fn each_service_port_of_0_gets_a_number_that_lasts() {
    let mut cluster = mesos_cluster(&[]);
    let written = |id, ports: Value| app(id, "true", json!({"instances": 0, "ports": ports}));
    let ann = Marathon::of(&cluster, &user(&cluster, "ann", ""));
    assert_eq!(
        ann.send("POST /v2/apps", written("first", json!([0, 10_001])), 201)["ports"],
        json!([10_000, 10_001])
    );
    let made = Marathon::admin(&cluster).send("POST /v2/apps", written("second", json!([0])), 201);
    assert_eq!(made["portDefinitions"], json!([{"port": 10_002, "protocol": "tcp"}]));
    cluster.restart_master_with(&MESOS);
    let marathon = Marathon::admin(&cluster);
    marathon.send("DELETE /v2/apps/first", Value::Null, 200);
    assert_eq!(
        marathon.send("PUT /v2/apps/second", written("second", json!([0])), 200)["version"],
        made["version"]
    );
    marathon.send("PUT /v2/apps/second", written("second", json!([0, 0])), 200);
    assert_eq!(marathon.get("/v2/apps/second")["app"]["ports"], json!([10_002, 10_000]));
}
