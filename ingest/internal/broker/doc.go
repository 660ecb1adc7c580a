// Package broker talks to Kafka's brokers for one source. It knows nothing of tables or the engine.
//
// A Client holds the connections, logs in on them, and finds the broker that takes each request. On top of it, a Reader
// gives one partition's log in order, as Messages, and a Member makes the requests of a member of a consumer group.
package broker
