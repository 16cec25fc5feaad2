; Where the running thread's stack ends. runtime.py states the contract.
;
; The C library reads /proc to answer for the main thread, so each thread asks it only once.

@stack_key = internal global i32 0

declare ptr @pthread_self()
declare i32 @pthread_getattr_np(ptr, ptr)
declare i32 @pthread_attr_getstack(ptr, ptr, ptr)

define i64 @terrace_stack_end() {
entry:
  %attributes = alloca [16 x i64]
  %end_at = alloca ptr
  %size_at = alloca i64
  %key = load i32, ptr @stack_key
  %known = call ptr @pthread_getspecific(i32 %key)
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %ask, label %done
ask:
  %self = call ptr @pthread_self()
  %error = call i32 @pthread_getattr_np(ptr %self, ptr %attributes)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %remember
remember:
  call i32 @pthread_attr_getstack(ptr %attributes, ptr %end_at, ptr %size_at)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %found = load ptr, ptr %end_at
  call i32 @pthread_setspecific(i32 %key, ptr %found)
  br label %done
done:
  %end = phi ptr [%known, %entry], [null, %ask], [%found, %remember]
  %is_ours = icmp ult ptr %end, %attributes ; A coroutine may run on a stack of its own.
  %address = ptrtoint ptr %end to i64
  %result = select i1 %is_ours, i64 %address, i64 0
  ret i64 %result
}
