<mujoco model="reacher">
  <compiler angle="radian"/>
  <option timestep="0.01">
    <flag contact="disable"/>
  </option>
  <default>
    <!-- The axes are vertical, so gravity does no work and every pose is an equilibrium. -->
    <joint axis="0 0 1" damping="0.05" armature="0.01"/>
    <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.02"/>
    <motor ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <body name="upper_arm">
      <joint name="shoulder"/>
      <geom mass="1"/>
      <body name="forearm" pos="0.3 0 0">
        <joint name="elbow" range="-2.8 2.8"/>
        <geom mass="0.6"/>
        <site name="tip" pos="0.3 0 0"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="shoulder" gear="4"/>
    <motor joint="elbow" gear="2"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 1.4"/>
  </keyframe>
</mujoco>
